"""The CUDA-graph runner gives the reference's outputs, with every feature at full strength."""

import random
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch

from draftwood.drafts.loader import read_draft
from draftwood.drafts.model_free.ngram import NgramDrafter
from draftwood.drafts.swap import install_draft
from draftwood.spec.runners.cuda_graph.graphs import Event
from draftwood.spec.runners.cuda_graph.runner import GraphRunner
from draftwood.spec.sampling.params import SamplingParams, ThinkingBudget
from draftwood.spec.scheduling.request import Request
from tests.drafters import RandomDrafter, RightDrafter, Scripted, WrongDrafter
from tests.engines import answer, drive, make_engine

PROMPT = [5, 80, 200, 5, 80, 9]


def expect(reference, requests):
    return {request.id: answer(reference, request) for request in requests}


def knowing(expected):
    return RightDrafter({id: output.tokens for id, output in expected.items()})


def assert_same(outputs, expected):
    def summary(output):
        scores = output.logprobs + (output.prompt_logprobs or [])
        ranked = [token for score in scores for token, _ in score.top]
        return (output.tokens, output.finish, ranked), [x for s in scores for x in (s.logprob, *dict(s.top).values())]

    for id, output in outputs.items():
        (exact, close), (wanted, near) = summary(output), summary(expected[id])
        assert exact == wanted, id
        assert close == pytest.approx(near, abs=1e-3)


def test_tritons_own_kernels_generate_the_reference_text(padded, reference, head):
    requests = [
        Request(id="greedy", prompt=PROMPT * 3, max_tokens=9),
        Request(id="sampled", prompt=PROMPT, max_tokens=9, sampling=SamplingParams(temperature=1, top_p=0.9, seed=3)),
    ]
    expected, engine = expect(reference, requests), padded(whole=True, draft=head, tree_rows=4, lookup=False)
    engine.drafter_set.drafters.insert(0, knowing(expected))
    outputs, stats = drive(engine, requests)
    assert isinstance(engine.runner, GraphRunner)
    assert_same(outputs, expected)
    assert len(engine.drafter_set.drafters) == 2
    assert any(step.accepted for step in stats)


def test_the_eager_path_generates_it_too(padded, reference):
    request = Request(id="a", prompt=PROMPT, max_tokens=5)
    expected = expect(reference, [request])
    engine = padded([knowing(expected)], whole=True, eager=True, tree_rows=4)
    assert not isinstance(engine.runner, GraphRunner)
    assert_same(drive(engine, [request])[0], expected)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_requests_and_drafters_gives_the_reference_answers(padded, reference, head, seed):
    rng = random.Random(seed)
    stem, requests = rng.choices(range(259), k=33), []
    for index in range(5):
        sampling = SamplingParams(
            temperature=rng.choice([0, 0.8]),
            top_k=rng.choice([0, 20]),
            seed=rng.getrandbits(64),
            repetition_penalty=rng.choice([1, 0.6, 1.3]),
            frequency_penalty=rng.choice([0, 0.5]),
            presence_penalty=rng.choice([0, -2]),
            logit_bias=rng.choice([{}, {2: 6.0, 9: 4.0}]),
        )
        request = Request(
            id=str(index),
            prompt=stem[: rng.choice([1, 32, 33])],
            max_tokens=[20, 0, 14, 1, 20][index],
            sampling=sampling,
            stop_tokens=frozenset(rng.sample(range(259), 4)),
            min_tokens=rng.choice([0, 9]),
            logprobs=rng.choice([None, 0, 3]),
            prompt_logprobs=rng.choice([None, None, 2]),
        )
        requests.append(request)
    expected = expect(reference, requests)
    right = knowing(expected)
    engine = padded(draft=head, lookup=False, tree_rows=[None, 12, 64][seed], max_step_rows=30, tree_width=12)
    engine.drafter_set.drafters[:0] = [
        WrongDrafter(right.answers),
        RandomDrafter(259, seed),
        right,
        NgramDrafter(),
    ]
    outputs, stats = drive(engine, requests, lambda: rng.random() < 0.7)
    assert_same(outputs, expected)
    assert len(engine.drafter_set.drafters) == 5
    assert any(step.accepted for step in stats)
    assert any(step.prompt_rows and step.drafted for step in stats)


def test_a_tree_of_64_rows_is_walked_to_its_end(padded, reference):
    request = Request(
        id="a", prompt=PROMPT, max_tokens=70, ignore_eos=True, sampling=SamplingParams(frequency_penalty=0.3)
    )
    expected = expect(reference, [request])
    outputs, stats = drive(padded([knowing(expected)], tree_rows=64), [request])
    assert_same(outputs, expected)
    assert [step.tokens for step in stats] == [0, 64, 5]


def test_preempted_requests_finish_the_same(padded, reference, folder):
    requests = [Request(id=str(i), prompt=[i + 3] * 9, max_tokens=30, ignore_eos=True) for i in range(2)]
    pool_gb = 4 * 2 * reference.model.page_bytes("auto") / 2**30
    outputs, stats = drive(padded(draft=folder, tree_rows=5, tree_width=1, kv_cache_gb=pool_gb), requests)
    assert_same(outputs, expect(reference, requests))
    assert any(step.preempted for step in stats)


def test_a_step_waits_for_the_device_once_and_a_grammar_once_more(padded, reference, monkeypatch):
    grammar = pytest.importorskip("llguidance").LLMatcher.grammar_from_regex("[a-f]{9}-[0-9]{4}")
    sampling = SamplingParams(temperature=1, presence_penalty=1)
    free = Request(id="free", prompt=PROMPT, max_tokens=20, sampling=sampling, min_tokens=18, logprobs=2)
    bound = replace(free, id="bound", grammar=grammar)
    expected, waits, wait = expect(reference, [free, bound]), [], Event.wait
    engine = padded([knowing(expected), RandomDrafter(259)], tree_rows=16)
    monkeypatch.setattr(Event, "wait", lambda mark: waits.append(wait(mark)))
    for request, extra in ((free, 0), (bound, 1)):
        waits.clear()
        outputs, stats = drive(engine, [request])
        assert_same(outputs, expected)
        assert len(waits) == sum(1 + extra * step.trees for step in stats)
        assert len(stats) < len(outputs[request.id].tokens) / 2
    assert outputs["bound"].finish == "stop"


def test_bad_words_are_banned_along_each_path_of_a_tree(padded, reference):
    free = Request(id="a", prompt=PROMPT, max_tokens=16, ignore_eos=True)
    said = answer(reference, free).tokens
    request = replace(free, sampling=SamplingParams(bad_words=(tuple(said[3:6]), (said[12],))))
    expected = expect(reference, [request])
    assert expected["a"].tokens != said
    tempter = RightDrafter({"a": said})
    tempter.name = "tempter"
    assert_same(drive(padded([tempter, knowing(expected)], tree_rows=16), [request])[0], expected)


def test_a_thinking_budget_closes_the_reasoning_inside_a_tree(padded, reference):
    budget = ThinkingBudget(tokens=5, opener="", closer="</think>", closing=(70, 71, 72))
    request = Request(id="a", prompt=PROMPT, max_tokens=14, ignore_eos=True, thinking_budget=budget)
    expected = expect(reference, [request])
    assert expected["a"].tokens[5:8] == [70, 71, 72]
    outputs, stats = drive(padded([knowing(expected)], tree_rows=16), [request])
    assert_same(outputs, expected)
    assert max(step.tokens for step in stats) > 8


def test_a_prediction_is_counted_and_the_trace_shows_the_kept_path(padded, reference):
    request = Request(id="a", prompt=PROMPT, max_tokens=9, ignore_eos=True, trace=True)
    tokens = answer(reference, request).tokens
    output = answer(padded(draft="lookup", tree_rows=16), replace(request, prediction=tokens))
    assert (output.tokens, output.sources) == (tokens, ["target", *["prediction"] * 7, "target"])
    assert output.predicted_tokens >= output.accepted_predictions == 7
    assert [node.token for node in output.tree if node.kept] == tokens[:-1]


def test_a_drafter_is_given_the_targets_best_tokens_at_every_row(padded, reference):
    class Recycler(RandomDrafter):
        def expand(self, nodes):
            nodes[0].tree.recycles = True
            return super().expand(nodes)

        def recycle(self, trees):
            ranked.extend((*tree[1:4], tree.best_tokens, torch.tensor(tree.best_logits).softmax(1)) for tree in trees)

    request, seen = Request(id="a", prompt=PROMPT, max_tokens=5), []
    for make in (partial(make_engine, reference.config.model, backend="reference"), padded):
        ranked = []
        answer(make([Recycler(259)], tree_rows=3), request)
        seen.append(ranked[0])
    assert seen[0][:4] == seen[1][:4] and len(seen[0][1]) == 3
    torch.testing.assert_close(seen[0][4], seen[1][4], atol=1e-3, rtol=0)


def test_an_observer_added_later_may_keep_the_states_that_it_is_given(padded, reference, monkeypatch):
    class Keeper(Scripted):
        name, aux_layers = "keeper", (1,)

        def __init__(self):
            self.kept = []

        def commit(self, commits, states):
            self.kept.append((states[1], commits[0].rows))

    request, seen = Request(id="a", prompt=PROMPT, max_tokens=8), []
    for engine in (reference, padded([knowing(expect(reference, [request]))], tree_rows=4)):
        engine.observers.append(keeper := Keeper())
        answer(engine, request)
        engine.observers.clear()
        seen.append(torch.cat([states[rows].cpu() for states, rows in keeper.kept]))
    torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)


def test_a_request_with_no_finite_logit_fails_alone(padded, reference):
    good, bad = (Request(id=id, prompt=[token], max_tokens=3) for id, token in (("good", 5), ("bad", 6)))
    engine = padded()
    with torch.inference_mode():
        engine.model.embedding[6] = torch.nan
    outputs, _ = drive(engine, [good, bad])
    assert (outputs["bad"].finish, outputs["bad"].tokens) == ("error", [])
    assert outputs["good"].tokens == answer(reference, good).tokens


def test_a_device_drafter_that_fails_is_dropped(padded, reference, head, monkeypatch):
    request, engine = Request(id="a", prompt=PROMPT * 4, max_tokens=4), padded(draft=head, lookup=False)
    monkeypatch.setattr(engine.runner.tree_builder.model, "follow", lambda *_: 1 / 0)
    assert answer(engine, request, drops=["head"]).tokens == answer(reference, request).tokens
    assert not engine.drafter_set.drafters


def test_the_draft_can_be_replaced_in_mid_stream(padded, reference, folder, head):
    request = Request(id="a", prompt=PROMPT, max_tokens=24, ignore_eos=True)
    engine, sources = padded(draft="lookup", tree_rows=4), {2: head, 5: str(folder)}
    step, steps = engine.step, count()

    def swap_and_step():
        if source := sources.get(next(steps)):
            install_draft(engine, read_draft(source, engine.model.checkpoint), source)
        return step()

    engine.step = swap_and_step
    outputs, stats = drive(engine, [request])
    assert_same(outputs, expect(reference, [request]))
    assert {"head", "model"} <= {source for step in stats for source, _ in step.drafted}
