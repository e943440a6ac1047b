"""What the engine asks of a runner, and what every runner does alike."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from torch import Tensor

from draftwood.spec.models.model import Model
from draftwood.spec.outputs import TARGET, Output
from draftwood.spec.sampling.sampler import score
from draftwood.spec.scheduling.scheduler import Chunk, Plan
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.controller import Controller
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.spec.speculation.drafter import Commit
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import MAX_TREE_ROWS

SCORED_ROWS = 64  # of a prompt at a time, to bound the memory of their logits


class Result(NamedTuple):
    """What a step did for one sequence."""

    commit: Commit
    output: Output | None  # None in the middle of a prompt
    path: list[Node]  # the nodes sampled at, from the root of the verified tree. Empty for a prompt chunk


class RunnerOutput(NamedTuple):
    results: list[Result]
    aux_states: dict[int, Tensor]  # [rows, hidden] for each layer that a drafter or an observer reads
    rows: int  # of the target's pass, padding included
    pass_s: float  # the time of that pass alone
    stage_s: dict[str, float]  # the host's time in each stage
    device_draft_s: float = 0.0  # of draft passes that the host only queued


class Runner(Protocol):
    model: Model
    max_in_flight: int  # how many steps may be started before the oldest one's output is taken

    @property
    def controller(self) -> Controller: ...

    def execute(self, plan: Plan) -> Callable[[], RunnerOutput]:
        """Start a step: draft, verify, sample, and leave the kept paths' keys in place.

        Calling the result waits for the step, and gives each sequence its new tokens. The engine does so in the order
        in which the steps started. It may leave out a sequence that has ended meanwhile.
        """

    def plans_ahead(self) -> bool:
        """Whether to start one step more, in which the last step's trees go on. Otherwise no sequence is in two."""

    def set_draft(self, draft: DraftModel) -> None:
        """Between two steps, build trees with this draft from now on. Its cache is allocated."""


@contextmanager
def timed(stage_s: dict[str, float], stage: str) -> Iterator[None]:
    start_s = time.perf_counter()
    yield
    stage_s[stage] = stage_s.get(stage, 0.0) + time.perf_counter() - start_s


def roots_of(plan: Plan, model: Model) -> list[Tree]:
    """A tree of one node for each decoding sequence."""
    max_depth = min(MAX_TREE_ROWS, model.architecture.shortest_window) - 1
    return [Tree(sequence, rows, min(max_depth, sequence.wanted - 1)) for sequence, rows in plan.decoding.items()]


def emit(sequence: Sequence, token: int, node: Node | None, output: Output) -> None:
    """Add a sampled token to its sequence and its output. `node` is the verified one that holds it, if any does."""
    output.tokens.append(token)
    output.sources.append(node.source if node else TARGET)
    output.accepted_predictions += bool(node and node.predicted)
    output.finish = sequence.append(token)


def tree_result(path: list[Node], first_row: int, output: Output) -> Result:
    tree = path[0].tree
    output.predicted_tokens = sum(node.predicted for node in tree.nodes) if tree.predictor else 0
    output.tree = tree.trace(path) if tree.sequence.request.trace else None
    return Result(Commit(tree.sequence, tree.position, [first_row + node.row for node in path]), output, path)


def chunk_result(
    model: Model, chunk: Chunk, first_row: int, hidden: Tensor, sample: Callable[[Output], None]
) -> Result:
    """`hidden` is the whole step's. If the chunk ends its prompt, `sample` adds the first token to the output."""
    sequence, rows = chunk.sequence, range(first_row, first_row + chunk.size)
    commit = Commit(sequence, sequence.computed, list(rows))
    if sequence.scores_prompt:
        score_prompt(model, sequence, hidden[rows.start : rows.stop])
    if chunk.size < sequence.pending:
        return Result(commit, None, [])
    output = sequence.new_output()
    if sequence.scores_prompt:
        output.prompt_logprobs, sequence.scores_prompt = sequence.prompt_logprobs, False
    if sequence.wanted > 0:
        sample(output)
    else:
        output.finish = "length"
    return Result(commit, output, [])


def score_prompt(model: Model, sequence: Sequence, hidden: Tensor) -> None:
    scored, alternatives = sequence.prompt_logprobs, sequence.request.prompt_logprobs or 0
    end = min(sequence.computed + len(hidden), len(sequence.tokens) - 1)
    first = sequence.request.prompt_logprobs_start + len(scored)  # after a preemption, some are known already
    for start in range(first, end, SCORED_ROWS):
        stop = min(start + SCORED_ROWS, end)
        logits = model.lm_head(
            hidden[start - sequence.computed : stop - sequence.computed], [sequence.lora_id] * (stop - start)
        )
        scored += score(logits, sequence.tokens[start + 1 : stop + 1], alternatives, model.kernels)
