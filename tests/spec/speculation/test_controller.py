"""The controller against a made-up machine and target, so that nothing here depends on a clock."""

import random
from statistics import mean
from types import SimpleNamespace

import pytest

from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.scheduling.request import ModelInfo, Request
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.controller import Controller
from draftwood.spec.speculation.drafter import Proposal
from draftwood.spec.speculation.drafter_set import DrafterSet
from draftwood.spec.speculation.tree import Tree
from tests.drafters import Scripted

FREE_TO_16 = {1: 1.0, 16: 1.05, 32: 2.0, 64: 4.0}
FREE_TO_4 = {1: 1.0, 4: 1.05, 8: 2.1, 64: 16.0}
INFO = ModelInfo(
    vocab_size=9, max_model_len=10**6, eos_tokens=frozenset(), sampling_defaults={},
    kv_pages=0, page_tokens=16, backend="", draft="",
)  # fmt: skip


class Boaster(Scripted):
    """Always sure of token 0, whatever the target does."""

    name, costly, calls = "boaster", True, 0

    def expand(self, nodes):
        self.calls += 1
        return [[Proposal(0, 0.9), Proposal(1, 0.05)] for _ in nodes]


def make_controller(curve):
    return Controller(DrafterSet([Boaster()]), StepCosts(curve), None, 4)


def simulate(controller, chances, steps=150, temperature=0, machine=None):
    """Each sequence's target draws token 0 with its own chance. Returns the last 50 steps' trees."""
    rng, history = random.Random(0), []
    request = Request(id="", prompt=[0], max_tokens=10**6, sampling=SamplingParams(temperature=temperature))
    sequences = [Sequence(request, INFO) for _ in chances]
    for _ in range(steps):
        trees, paths = [Tree(sequence, 64, 63) for sequence in sequences], []
        controller.draft(trees, 0)
        for tree, chance in zip(trees, chances, strict=True):
            path, node = [], tree.root
            while node and node.row >= 0:
                path.append(node)
                tree.sequence.append(0 if rng.random() < chance else 5)
                node = node.children.get(tree.sequence.tokens[-1])
            paths.append(path)
        controller.learn(paths)
        if machine:
            controller.costs.observe(size := sum(tree.size for tree in trees), 0, 0, machine(size))
        history.append(trees)
    return history[-50:]


def rows(history):
    return mean(sum(len(tree.nodes) for tree in trees) for trees in history)


def test_a_tree_fills_the_rows_that_are_free_on_this_machine():
    assert 14 <= rows(simulate(make_controller(FREE_TO_16), [0.9])) <= 16
    assert rows(simulate(make_controller(FREE_TO_4), [0.85])) == 4


def test_a_slow_link_between_stages_gets_larger_trees_from_the_start_or_once_it_is_felt():
    quick, slow = (StepCosts({rows: link_s + s for rows, s in FREE_TO_4.items()}) for link_s in (0, 6))
    timed_slow = make_controller({rows: slow.seconds(rows) for rows in FREE_TO_4})
    assert rows(simulate(timed_slow, [0.85], machine=slow.seconds)) > 9
    controller = make_controller(FREE_TO_4)
    assert rows(simulate(controller, [0.85], machine=quick.seconds)) < 4.5
    assert rows(simulate(controller, [0.85], 400, machine=slow.seconds)) > 6


def test_a_full_batch_gets_no_trees_and_a_quiet_one_gets_them_back():
    controller = make_controller(FREE_TO_16)
    assert rows(simulate(controller, [0.8] * 48)) == 48
    assert rows(simulate(controller, [0.8])) > 8


def test_one_lucky_timing_does_not_make_a_full_batch_draft():
    controller = make_controller({1: 1.0, 4: 1.05, 8: 2.1, 32: 8.4, 64: 12.0})
    [drafter] = controller.drafter_set.drafters
    simulate(controller, [0.8] * 32, 240)
    assert drafter.calls <= 12


def test_a_useless_drafter_is_only_probed_until_it_recovers():
    controller = make_controller(FREE_TO_16)
    [drafter] = controller.drafter_set.drafters
    simulate(controller, [0.0])
    drafter.calls = 0
    assert rows(simulate(controller, [0.0], 240)) < 1.1
    assert 0 < drafter.calls <= 12
    assert rows(simulate(controller, [0.9], 400)) > 8


class Mumbler(Boaster):
    def expand(self, nodes):
        return [[Proposal(1, 0.0001), Proposal(0, 0.001)] for _ in nodes]


def test_long_shots_are_ignored_but_a_modest_drafter_is_found_out():
    history = simulate(Controller(DrafterSet([Mumbler()]), StepCosts(FREE_TO_16), None, 4), [0.9], 400)
    assert rows(history) > 8
    assert all(list(trees[0].root.children) == [0] for trees in history)


@pytest.mark.parametrize("chance", [0.4, 0.7, 0.95])
def test_chances_follow_the_target_and_not_the_drafters_word(chance):
    history = simulate(make_controller(FREE_TO_16), [chance] * 2, 500)
    assert history[-1][0].root.children[0].chance == pytest.approx(chance, abs=0.07)


def test_costs_follow_a_slower_machine_and_shrug_off_one_stall():
    costs = StepCosts(FREE_TO_16)
    costs.observe(16, 0, 0, 500.0)
    assert costs.seconds(16) < 1.2
    for _ in range(100):
        costs.observe(16, 0, 0, 2.1)
        costs.observe(1, 0, 0, 2.0)
    assert (costs.seconds(1), costs.seconds(16)) == pytest.approx((2.0, 2.1), rel=0.03)


class Clocked(Boaster):
    """A drafter that runs no model, and takes a twentieth of a step for each call."""

    costly, now_s = False, 0.0

    def expand(self, nodes):
        self.now_s += 0.05
        return super().expand(nodes)


@pytest.fixture
def clocked(monkeypatch):
    drafter = Clocked()
    monkeypatch.setattr(
        "draftwood.spec.speculation.controller.time", SimpleNamespace(perf_counter=lambda: drafter.now_s)
    )
    return drafter, Controller(DrafterSet([drafter]), StepCosts(FREE_TO_16), None, 4)


def test_drafting_that_loses_time_is_paused_until_it_pays_again(clocked):
    drafter, controller = clocked
    simulate(controller, [0.0], 300)
    drafter.now_s = 0
    simulate(controller, [0.0], 2000)
    assert 0 < drafter.now_s < 0.0015 * 2000
    assert rows(simulate(controller, [0.9], 400)) > 8


def test_a_pause_for_hot_requests_or_a_full_batch_does_not_hold_up_others(clocked):
    _, controller = clocked
    simulate(controller, [0.0], 300, temperature=2)
    simulate(controller, [0.0] * 40, 300, temperature=1)
    assert all(len(trees[0].nodes) > 1 for trees in simulate(controller, [0.9], 5))


def test_one_stall_pauses_nothing(clocked):
    drafter, controller = clocked
    simulate(controller, [0.8])
    controller.pauses.pay(1000)
    drafter.calls = 0
    simulate(controller, [0.8], 1)
    assert drafter.calls
