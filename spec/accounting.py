"""What a step did and cost: for the metrics, and to correct the estimate of later steps."""

from draftwood.spec.outputs import StepStats
from draftwood.spec.runners.base import RunnerOutput
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.scheduling.scheduler import Chunk
from draftwood.spec.speculation.tree import Node

SPARE_ROWS, SPARE_COST = 3, 1.5  # compute is spare if that many rows for each sequence cost under that many plain steps


def count_tokens(stats: StepStats, paths: list[list[Node]], chunks: list[Chunk]) -> None:
    trees = [path[0].tree for path in paths]
    stats.prompt_rows = sum(chunk.size for chunk in chunks)
    stats.decoding, stats.trees = len(trees), sum(tree.size > 1 for tree in trees)
    stats.tokens = sum(map(len, paths))
    stats.drafted = [(node.source, node.depth) for tree in trees for node in tree.nodes[1:]]
    for tree in trees:
        stats.drafted += tree.rejected
    stats.accepted = [(node.source, node.depth) for path in paths for node in path[1:]]


def note_conditions(stats: StepStats, costs: StepCosts, paths: list[list[Node]]) -> None:
    """What limits the gain of any draft, however good."""
    if trees := [path[0].tree for path in paths]:
        keys = sum(tree.position for tree in trees)
        plain_s, drafted_s = (costs.seconds(rows * len(trees), keys, rows * keys) for rows in (1, SPARE_ROWS))
        stats.spare_compute = drafted_s < SPARE_COST * plain_s
        stats.temperature = max(tree.sequence.request.sampling.temperature for tree in trees)


def time_forward(costs: StepCosts, ran: RunnerOutput, paths: list[list[Node]], chunks: list[Chunk]) -> float:
    """Correct `costs` by this pass. Returns the seconds of passes that the drafts saved, or lost if it is negative.

    The estimate is a share of the measured time, so a step with no drafted rows saves exactly nothing.
    """
    if not paths:  # a prompt's rows need no logits, so steps of prompts alone would mislead
        return 0.0
    trees, prompt_rows = [path[0].tree for path in paths], sum(chunk.size for chunk in chunks)
    keys, prompt_keys = sum(tree.position for tree in trees), sum(s.computed for s, _ in chunks)
    prompt_row_keys = sum(count * (s.computed + count // 2) for s, count in chunks)
    row_keys = sum(tree.position * tree.size for tree in trees) + prompt_row_keys
    costs.observe(ran.rows, keys + prompt_keys, row_keys, ran.pass_s)
    if all(tree.size == 1 for tree in trees):
        return 0.0
    plain_s = costs.seconds(len(trees) + prompt_rows, keys + prompt_keys, keys + prompt_row_keys)
    plain_s += costs.seconds(len(trees), keys, keys) * (sum(map(len, paths)) / len(trees) - 1)
    return ran.pass_s * (plain_s / costs.seconds(ran.rows, keys + prompt_keys, row_keys) - 1)
