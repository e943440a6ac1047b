"""Putting the CUDA-graph runner together: size its buffers, capture every graph, and time the buckets."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from draftwood.spec.config import EngineConfig
from draftwood.spec.models.model import Model
from draftwood.spec.runners.cuda_graph.buckets import (
    MOST_DRAFTED_ROWS,
    SMALL_ROWS,
    batch_bucket,
    row_bucket,
    row_buckets,
)
from draftwood.spec.runners.cuda_graph.controller import BucketController
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.runners.cuda_graph.graphs import Event
from draftwood.spec.runners.cuda_graph.input_buffers import RANKED_DRAWS, InputBuffers, Shape
from draftwood.spec.runners.cuda_graph.runner import GraphRunner
from draftwood.spec.runners.cuda_graph.tree_builder import DeviceTreeBuilder
from draftwood.spec.scheduling.costs import StepCosts, varied_tokens, work_curve
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.spec.scheduling.scheduler import DEFAULT_STEP_ROWS
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.spec.speculation.drafter import Drafter
from draftwood.spec.speculation.drafter_set import DrafterSet
from draftwood.verify_kernels.batch import Batch, Rows

PROBED_SEQUENCES = 32  # attention over one sequence is too quick to time beside the weights


def graph_runners(
    config: EngineConfig,
    model: Model,
    drafters: Sequence[Drafter],
    draft: DraftModel | None,
    max_len: int,
    graphed_model: Callable[[Any, InputBuffers, DeviceTreeBuilder | None], GraphedModel],
) -> list[GraphRunner]:
    """One for each pass that the model can have under way."""
    device, batch_size = model.kernels.device, batch_bucket(config.max_num_seqs)
    tree_rows = max(batch_size * (config.tree_rows or 1), batch_size + MOST_DRAFTED_ROWS)
    rows = row_bucket((config.max_step_rows or DEFAULT_STEP_ROWS[device.type]) + tree_rows)
    each: list[GraphedModel] = []
    for _ in range(model.stages):
        inputs, beside = InputBuffers(device, batch_size, rows, max_len), each[0].tree_builder if each else None
        builder = DeviceTreeBuilder(draft, inputs, config.tree_width, beside) if draft else None
        each.append(graphed_model(model, inputs, builder))
    graphed, drafter_set = each[0], DrafterSet([*drafters, *filter(None, [each[0].tree_builder])])
    aux_layers = frozenset(drafter_set.aux_layers)

    def run(rows: int, keys: int, sequences: int) -> None:
        chains = [chain(graphed, keys, rows, max_len, at) for at in range(sequences)]
        shape = dummy_inputs(graphed, chains, batch_bucket(sequences), tree_rows)
        graphed.forward(shape, aux_layers)
        graphed.accept(shape)
        Event(device).wait()

    if captures(device):
        logging.getLogger("draftwood.progress").info("compiling kernels and capturing CUDA graphs")
        for own in each:
            capture_all(own, aux_layers, max_len, tree_rows, bool(drafters))
    knots = [1, 16, *(size for size in (*SMALL_ROWS, 1024) if size not in (1, 16) and size <= rows)]
    costs = StepCosts.measure(
        run, max(max_len, 16), knots, work_curve(model.architecture), min(batch_size, PROBED_SEQUENCES)
    )
    controller = BucketController(drafter_set, costs, config.tree_rows, config.tree_width)
    return [GraphRunner(own, controller) for own in each]


def captures(device: torch.device) -> bool:
    return device.type == "cuda"


def chain(graphed: GraphedModel, keys: int, rows: int, max_len: int, index: int = 0) -> Rows:
    """Rows to rehearse with. The pool is still blank, so any pages will do, but each index has its own."""
    trunks, pool = [min(keys + row, max_len) for row in range(rows)], graphed.caches[0].data.shape[1]
    count = pages_for(trunks[-1] + 2)
    return Rows([page % pool for page in range(index * count, (index + 1) * count)], trunks, [1] * rows)


def dummy_inputs(
    graphed: GraphedModel, sequences: list[Rows], batch_size: int, most_draws: int = SMALL_ROWS[-1]
) -> Shape:
    """Send rows that belong to no request. The device must have finished with the last ones."""
    rows = sum(len(sequence.trunks) for sequence in sequences)
    shape = Shape(batch_size, row_bucket(rows), row_bucket(min(rows, most_draws)))
    graphed.inputs.fill_rows(Batch.of(sequences, torch.device("cpu")), range(min(rows, shape.draws)), shape)
    graphed.inputs.host.tokens[:rows] = varied_tokens(rows, graphed.model.architecture.vocab_size)
    graphed.inputs.send()
    return shape


def capture_all(
    graphed: GraphedModel, aux_layers: frozenset[int], max_len: int, most_draws: int, recycles: bool
) -> None:
    """So that no request waits for a compiler or a capture."""
    for batch_size in (1 << power for power in reversed(range(len(graphed.inputs.pages).bit_length()))):
        # The largest graph comes first, so that the others fit in its memory.
        for rows in reversed(row_buckets(1, graphed.inputs.spare_row)):
            if graphed.inputs.shape(batch_size, rows, 1).batch_size != batch_size:
                continue
            shape = dummy_inputs(graphed, [chain(graphed, 0, rows, max_len)], batch_size, most_draws)
            if rows > batch_size // 2:
                graphed.pick(shape)
                graphed.forward(shape, aux_layers)
                if graphed.tree_builder:
                    graphed.follow(shape)
            graphed.accept(shape)
            if recycles and shape.draws <= RANKED_DRAWS:
                graphed.accept(shape._replace(ranks=True))
            Event(graphed.model.kernels.device).wait()
        graphed.place_roots(batch_size)
        if graphed.tree_builder:
            graphed.draft(batch_size, graphed.tree_builder.depths)
    compile_penalties(graphed)


def compile_penalties(graphed: GraphedModel) -> None:
    logits, layout = graphed.logits(1), graphed.inputs.logits_layout(1)
    history, penalties = logits.new_zeros(1, 3, logits.shape[1]), logits.new_ones(len(layout.row_starts), 3)
    graphed.model.kernels.penalize(logits, history, torch.zeros_like(layout.row_starts), penalties, layout)
