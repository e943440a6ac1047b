"""Putting the padded path together: size its buffers, capture every graph, and time the buckets."""

from collections.abc import Sequence

from draftwood.spec.config import EngineConfig
from draftwood.spec.costs import StepCosts
from draftwood.spec.drafter import Drafter
from draftwood.spec.followers import Followers
from draftwood.spec.graphs.buckets import GRAPHED_ROWS, MOST_DRAFTED_ROWS, row_bucket, seat_bucket
from draftwood.spec.graphs.controller import BucketController
from draftwood.spec.graphs.graphs import Mark
from draftwood.spec.graphs.growth import DeviceDrafter, Growth
from draftwood.spec.graphs.passes import Passes
from draftwood.spec.graphs.runner import GraphRunner
from draftwood.spec.graphs.stage import Shape, Stage
from draftwood.spec.model import Model
from draftwood.spec.pages import pages_for
from draftwood.spec.scheduler import DEFAULT_STEP_ROWS
from draftwood.verify_kernels.batch import Rows


def graph_runner(config: EngineConfig, model: Model, drafters: Sequence[Drafter], max_len: int) -> GraphRunner:
    device, seats = model.kernels.device, seat_bucket(config.max_num_seqs)
    tree_rows = max(seats * (config.tree_rows or 1), seats + MOST_DRAFTED_ROWS)
    rows = row_bucket((config.max_step_rows or DEFAULT_STEP_ROWS[device.type]) + tree_rows)
    stage, followers = Stage(device, seats, rows, max_len), Followers(drafters)
    drafter = next((drafter for drafter in drafters if isinstance(drafter, DeviceDrafter)), None)
    passes = Passes(model, stage, Growth(drafter, stage, config.tree_width) if drafter else None)
    taps = frozenset(followers.taps)

    def run(rows: int, keys: int) -> None:
        shape = stage_rehearsal(passes, [chain(passes, keys, rows, max_len)], 1)
        passes.forward(shape, taps)
        passes.accept(shape)
        Mark(device).wait()

    if device.type == "cuda":
        capture_all(passes, taps, max_len)
    knots = [1, 16, *(size for size in (*GRAPHED_ROWS, 1024) if size not in (1, 16) and size <= rows)]
    costs = StepCosts.measure(run, max(max_len, 16), knots)
    return GraphRunner(passes, BucketController(followers, costs, config.tree_rows, config.tree_width))


def chain(passes: Passes, keys: int, rows: int, max_len: int) -> Rows:
    """Rows to rehearse with. The pool is still blank, so any page will do."""
    trunks, pool = [min(keys + row, max_len) for row in range(rows)], passes.cache.data.shape[1]
    return Rows([page % pool for page in range(pages_for(trunks[-1] + 2))], trunks, [1] * rows)


def stage_rehearsal(passes: Passes, sequences: list[Rows], seats: int) -> Shape:
    """Stage rows that belong to no request. The device must have finished with the last ones."""
    rows = sum(len(sequence.trunks) for sequence in sequences)
    shape = Shape(seats, row_bucket(rows), min(row_bucket(rows), GRAPHED_ROWS[-1]))
    passes.stage.fill_rows(sequences, range(min(rows, shape.draws)), shape)
    passes.stage.send()
    return shape


def capture_all(passes: Passes, taps: frozenset[int], max_len: int) -> None:
    """So that no request waits for a compiler or a capture. The last size has no graph, but has its own kernels."""
    for seats in (1 << power for power in reversed(range(len(passes.stage.pages).bit_length()))):
        for rows in (
            *reversed(GRAPHED_ROWS),
            row_bucket(GRAPHED_ROWS[-1] + 1),
        ):  # the others fit in the largest's memory
            shape = stage_rehearsal(passes, [chain(passes, 0, rows, max_len)], seats)
            if rows > seats // 2:
                passes.pick(shape)
                passes.forward(shape, taps)
                if passes.growth:
                    passes.follow(shape)
            passes.accept(shape)
            Mark(passes.model.kernels.device).wait()
        if passes.growth:
            passes.draft(seats, passes.growth.depths)
