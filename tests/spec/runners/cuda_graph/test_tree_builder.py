"""Trees grown and picked on the device. A fault here would not change an answer, only its speed."""

import pytest
import torch

from draftwood.drafts import vocabulary
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from draftwood.spec.speculation.drafter import Proposal
from draftwood.spec.speculation.tree import Tree
from tests.drafters import RightDrafter, Scripted
from tests.engines import answer, drive, make_engine


@pytest.mark.parametrize(("kind", "temperature"), [("head", 0), ("head", 0.7), ("block", 0), ("dflash2", 0)])
@torch.inference_mode()
def test_a_draft_guesses_on_the_device_what_it_does_on_the_host(
    padded, reference, folder, head, block, dflash2, kind, temperature
):
    draft = {"head": head, "block": block, "dflash2": dflash2}[kind]
    request = Request(
        id="a", prompt=list(range(3, 23)), max_tokens=30, sampling=SamplingParams(temperature=temperature)
    )
    settings, right = {"draft": draft, "lookup": False, "tree_rows": 4}, RightDrafter({})
    right.answers["a"] = answer(reference, request).tokens
    device, host = padded(**settings), make_engine(folder, backend="reference", **settings)
    device.drafter_set.drafters.append(right)
    for engine in (device, host):
        engine.add(request)
    for _ in range(3):  # so that the head's cache holds a prompt and kept paths
        device.step()
    tokens = device.sequences["a"].tokens
    host.runner.controller.tree_rows = 1
    while len(host.sequences["a"].tokens) < len(tokens):
        host.step()

    found, (drafter,) = device.runner.tree_builder.guesses.device, host.drafter_set.drafters
    nodes = {0: Tree(*host.scheduler.plan().decoding.popitem(), 8).root}
    for depth in range(3):
        proposals = dict(zip(nodes, map(dict, drafter.expand(list(nodes.values()))), strict=True))
        columns = (
            column[0, depth, :4].tolist() for column in (found.names, found.parents, found.tokens, found.confidence)
        )
        parents, nodes = nodes, {}
        for name, parent, token, confidence in zip(*columns, strict=True):
            assert proposals[parent][token] == pytest.approx(confidence, rel=1e-3)
            nodes[name] = parents[parent].child(token)


def test_a_model_that_drafts_for_itself_is_always_right_through_prefix_hits(padded, folder):
    engine, prompt = padded(draft=folder, lookup=False, tree_rows=4, tree_width=1), list(range(3, 23))
    for _ in range(2):
        outputs, stats = drive(engine, [Request(id="a", prompt=prompt, max_tokens=14, ignore_eos=True)])
        assert [step.tokens for step in stats] == [0, 1, 4, 4, 4]  # the device first drafts after a decoding step
        prompt = prompt + outputs["a"].tokens
    assert outputs["a"].cached_tokens == 31


def test_a_guess_that_host_and_device_share_takes_one_row(padded, reference, folder):
    request = Request(id="a", prompt=[7, 8], max_tokens=20, ignore_eos=True, trace=True)
    engine = padded(draft=folder, lookup=False, tree_rows=5, tree_width=1)
    engine.drafter_set.drafters.append(RightDrafter({"a": answer(reference, request).tokens}))
    engine.add(request)
    tree = [engine.step() for _ in range(3)][-1].outputs[0].tree
    assert [(node.parent, node.kept) for node in tree] == [(parent, True) for parent in range(-1, 4)]


def test_the_rows_go_to_the_likeliest_nodes_of_the_whole_batch(padded, monkeypatch):
    class Uneven(Scripted):
        name = "uneven"

        def guess(self, node):
            return [Proposal(7, {"sure": 0.95, "unsure": 0.5}[node.tree.sequence.request.id])]

    engine = padded([Uneven()])
    monkeypatch.setattr(engine.runner.controller, "choose_rows", lambda *_: 6)
    for id in ("unsure", "sure"):
        engine.add(Request(id=id, prompt=[5], max_tokens=30, trace=True))
    engine.step()
    assert {output.request_id: len(output.tree) for output in engine.step().outputs} == {"unsure": 1, "sure": 7}


def test_the_heads_vocabulary_follows_the_text_on_the_device_too(padded, head, monkeypatch):
    monkeypatch.setattr(vocabulary, "MOST_FREQUENT", 28)
    engine = padded(draft=head, lookup=False, tree_rows=2)
    output, drafter = (
        answer(engine, Request(id="a", prompt=[200, 201], max_tokens=3)),
        engine.runner.tree_builder,
    )
    assert drafter.tokens.tolist() == engine.draft.vocabulary.tokens
    assert {200, 201, *output.tokens} <= set(engine.draft.vocabulary.tokens)
