"""What the engine asks of a runner, and what every runner does alike."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from draftwood.spec.models.model import Model
from draftwood.spec.outputs import Output
from draftwood.spec.sampling.sampler import score
from draftwood.spec.scheduling.scheduler import Chunk
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.controller import Controller
from draftwood.spec.speculation.drafter import Commit, Observer
from draftwood.spec.speculation.tree import Node, Tree

SCORED_ROWS = 64  # of a prompt at a time, to bound the memory of their logits

State = TypeVar("State")


class ForwardPass(NamedTuple):
    aux_states: dict[int, Tensor]  # [rows, hidden] for each layer that a drafter or an observer reads
    rows: int  # padding included
    seconds: float


class Result(NamedTuple):
    """What a step did for one sequence."""

    commit: Commit
    output: Output | None  # None in the middle of a prompt
    path: list[Node]  # the nodes sampled at, from the root of the verified tree. Empty for a prompt chunk


class Runner(Protocol[State]):
    """The stages of a step, in order. `State` is what the runner carries from one to the next."""

    model: Model

    @property
    def controller(self) -> Controller: ...

    def draft(self, trees: list[Tree], chunks: list[Chunk]) -> State:
        """Grow the trees from their roots, and choose the nodes to verify."""

    def forward(self, state: State) -> ForwardPass:
        """Run the target over every row, and wait for it."""

    def accept(self, state: State) -> list[Result]:
        """Give each sequence its new tokens."""

    def commit(self, state: State, results: list[Result]) -> None:
        """Leave the kept paths' keys in place for the next step."""

    def set_drafters(self, drafters: list[Observer]) -> None:
        """Between two steps, take these in place of those that run."""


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
    for start in range(len(scored), end, SCORED_ROWS):  # after a preemption, some are known already
        stop = min(start + SCORED_ROWS, end)
        logits = model.lm_head(hidden[start - sequence.computed : stop - sequence.computed])
        scored += score(logits, sequence.tokens[start + 1 : stop + 1], alternatives, model.kernels)
