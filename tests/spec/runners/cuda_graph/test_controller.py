"""Choosing buckets and passes, with costs like an H200's and no model at all."""

from types import SimpleNamespace

import numpy as np
import pytest

from draftwood.drafts.model_free.ngram import NgramDrafter
from draftwood.spec.runners.cuda_graph.buckets import batch_bucket, row_bucket
from draftwood.spec.runners.cuda_graph.controller import CONFIDENCES, BucketController
from draftwood.spec.runners.cuda_graph.tree_builder import GUESSES
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.speculation.controller import PROBE_STEPS
from draftwood.spec.speculation.drafter_set import DrafterSet
from draftwood.spec.speculation.tree import Tree

STEP_MS = {1: 4.7, 16: 5.0, 64: 5.5, 128: 6.1, 256: 8.6, 512: 13.3}


def new_controller():
    return BucketController(DrafterSet([]), StepCosts({rows: ms / 1000 for rows, ms in STEP_MS.items()}), None, 4)


def new_trees(count):
    sampler = SimpleNamespace(metadata=SimpleNamespace(temperature=0))
    sequence = SimpleNamespace(tokens=[1] * 100, sampler=sampler, lora_id=0)
    return [Tree(sequence, 64, 63) for _ in range(count)]


def settle(controller, sequences, chance, steps=PROBE_STEPS):
    """The depth and the rows of each step, with a drafter whose best guess is right that often."""
    trees, choices, batch_size = new_trees(sequences), [], batch_bucket(sequences)
    path_prob = np.outer(chance ** np.arange(1, 13), 0.2 ** np.arange(GUESSES))
    for _ in range(steps):
        price = controller.price(trees)
        depth = controller.choose_depth(trees, batch_size, 12, price)
        budget = controller.choose_rows(trees, [depth] * sequences, sequences, price)
        if depth:
            controller.observe_drafts(np.tile(path_prob[:depth], (sequences, 1, 1)), batch_size, depth * 3e-4)
        controller.learn([])
        controller.tokens = 1 + np.sort(path_prob[:depth].ravel())[::-1][: budget // sequences].sum()
        controller.verified_rows = 1 + budget / sequences
        choices.append((depth, sequences + budget))
    return choices


def test_a_lone_request_gets_a_deep_tree_and_a_crowd_gets_none():
    (deep, many), (shallow, some), (none, roots) = (settle(new_controller(), n, 0.65)[-1] for n in (1, 64, 512))
    assert deep >= 4 and many >= 16
    assert deep > shallow > 0 and some / 64 < many
    assert (none, roots) == (0, 512)


@pytest.mark.parametrize("sequences", [1, 5, 33])
def test_the_budget_fills_its_bucket(sequences):
    assert all(rows == row_bucket(rows) for depth, rows in settle(new_controller(), sequences, 0.7) if depth)


def test_a_useless_drafter_is_only_probed_until_it_recovers():
    controller = new_controller()
    settle(controller, 1, 0.01, 2 * PROBE_STEPS)
    assert sum(depth for depth, _ in settle(controller, 1, 0.01)) == 1
    assert settle(controller, 1, 0.8, 2 * PROBE_STEPS)[-1][0] >= 6


def test_the_hosts_drafters_run_only_while_their_tokens_pay_for_the_wait():
    def steps_that_wait(host_s, gain):
        controller, waits = BucketController(DrafterSet([NgramDrafter()]), new_controller().costs, None, 4), 0
        controller.depth_s[64] = 5e-4
        for _ in range(1000):
            if not controller.plans_ahead(64, price=4000):
                controller.observe_host(host_s, 64)
                controller.observe_host_gains([gain] * 8)
                waits += 1
            controller.learn([])
        return waits

    assert steps_that_wait(host_s=0.001, gain=0.01) == 1000  # the draft's passes cover it
    assert steps_that_wait(host_s=0.010, gain=2) == 1000
    assert 5 < steps_that_wait(host_s=0.010, gain=0.1) < 25


def test_the_draft_goes_deeper_while_the_device_would_wait_for_the_host():
    def depth(host_s, drafters):
        controller = BucketController(DrafterSet(drafters), new_controller().costs, None, 4)
        for _ in range(9):
            controller.observe_host(host_s, 1)
            controller.observe_host_gains([5])
        return settle(controller, 1, 0.5)[-1][0]

    assert depth(0.0003, [NgramDrafter()]) == depth(0.003, []) < 7
    assert depth(0.003, [NgramDrafter()]) == 10


def test_buckets_that_turn_out_dear_are_given_up():
    controller = new_controller()
    before = settle(controller, 8, 0.75)[-1][1]
    for _ in range(150):
        for rows, ms in STEP_MS.items():
            controller.costs.observe(rows, 0, 0, ms / 1000 * (3 if rows >= 64 else 1))
    assert settle(controller, 8, 0.75)[-1][1] < before / 2


def test_the_devices_calibration_table_follows_what_the_target_draws():
    controller, (tree,) = new_controller(), new_trees(1)
    guesses = SimpleNamespace(
        tokens=np.array([[7]]),
        parents=np.array([[0]]),
        path_prob=np.array([[0.9]]),
        confidence=CONFIDENCES[None, -2:-1],
    )
    for step in range(400):
        controller.learn_from_device(tree, [7 if step % 4 == 0 else 8], "head", guesses)
    assert controller.calibration_table(tree, "head")[0, -2] == pytest.approx(0.25, abs=0.05)
