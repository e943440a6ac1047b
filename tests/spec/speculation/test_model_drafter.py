"""A draft model that goes on below the nodes that it skipped."""

import pytest
import torch

from draftwood.drafts.swap import install_draft
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.scheduling.request import Request
from draftwood.spec.speculation.drafter import Proposal
from draftwood.spec.speculation.tree import Tree
from tests.drafters import RightDrafter
from tests.engines import answer, drive, make_engine
from tests.heads import random_head

REQUESTS = [Request(id=str(n), prompt=list(range(5, 22 + n)), max_tokens=60, ignore_eos=True) for n in range(2)]


def started(target, kind):
    engine = make_engine(target, draft=target if kind == "model" else "off", lookup=False, backend="reference")
    if kind == "head":
        install_draft(engine, random_head(engine.model.checkpoint), "a head")
    for request in REQUESTS:
        engine.add(request)
    engine.step()
    assert all(sequence.decoding for sequence in engine.sequences.values())
    return engine.runner.drafter, list(engine.sequences.values())


@torch.inference_mode()
def guesses(target, kind, skipped):
    """At the end of a chain of 5 nodes under each root. `skipped` holds each one's depths that get no pass."""
    drafter, sequences = started(target, kind)
    nodes = [Tree(sequence, 12, 11).root for sequence in sequences]
    for depth in range(6):
        asked = [node for node, own in zip(nodes, skipped, strict=True) if depth not in own]
        assert all(map(drafter.can_expand, asked))
        found = drafter.expand(asked) if asked else None
        nodes = [node.child(30 + depth) for node in nodes]
    return [[token for token, _ in own] for own in found], [chance for own in found for _, chance in own]


@pytest.mark.parametrize(
    ("kind", "skipped"),
    [
        ("model", [{0, 1, 2, 3, 4}, {2, 3, 4}]),
        ("model", [{0, 1}, {4}]),
        ("head", [{0}, {4}]),  # a head's features are exact only after a run of one
        ("head", [{0, 2, 4}, set()]),
    ],
)
def test_guesses_below_a_run_are_those_that_a_pass_at_each_node_gives(tiny_llama, kind, skipped):
    (tokens, chances), expected = guesses(tiny_llama, kind, skipped), guesses(tiny_llama, kind, [set(), set()])
    assert tokens == expected[0]
    assert chances == pytest.approx(expected[1], rel=1e-3)


@torch.inference_mode()
def test_runs_take_no_more_slots_than_the_tree_has(tiny_llama):
    drafter, [sequence, _] = started(tiny_llama, "head")
    root = Tree(sequence, 10, 9).root
    ends = [root.child(first).child(7).child(8).child(9) for first in (1, 2)]
    assert all(map(drafter.can_expand, ends))
    assert [bool(found) for found in drafter.expand(ends)] == [True, False]
    assert not drafter.can_expand(ends[1].child(3))


class Gappy(RightDrafter):
    """Sure of two tokens in every three, as a grammar is of the keys between the values."""

    def guess(self, node):
        return [Proposal(self.next_token(node), 1.0)] if (node.tree.position + node.depth) % 3 else []


@pytest.mark.parametrize("goes_on", [True, False])
def test_the_controller_lets_a_model_fill_the_gaps_between_runs(tiny_llama, goes_on):
    request = REQUESTS[0]
    expected = answer(make_engine(tiny_llama), request).tokens
    engine = make_engine(tiny_llama, draft=tiny_llama, lookup=False)
    controller, engine.draft.guesses_chains = engine.runner.controller, goes_on
    controller.costs = StepCosts({1: 100.0, 64: 101.0})
    controller.costs.observe = lambda *_: None
    engine.drafter_set.drafters.insert(0, Gappy({request.id: expected}))
    outputs, stats = drive(engine, [request])
    assert outputs[request.id].tokens == expected
    sources = [source for step in stats for source, depth in step.accepted if depth > 2]
    assert ("model" in sources) == goes_on
