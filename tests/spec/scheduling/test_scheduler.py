from dataclasses import replace

import pytest

from draftwood.spec.errors import RequestError, UserError
from draftwood.spec.scheduling import scheduler
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.scheduling.request import Request
from tests.drafters import RandomDrafter
from tests.engines import answer, count_pages, drive, make_engine


def request(id, prompt_tokens=4, max_tokens=4, **settings):
    prompt = [(ord(id[0]) + i * 7) % 259 for i in range(prompt_tokens)]
    return Request(id=id, prompt=prompt, max_tokens=max_tokens, ignore_eos=True, **settings)


def order_of_finishing(engine, requests):
    return "".join(output.request_id for output in engine.run(requests))


def test_a_stream_gains_a_token_in_every_step_of_a_long_prompt(tiny_llama):
    engine = make_engine(tiny_llama, max_step_rows=32)
    engine.add(request("a", max_tokens=100))
    engine.step()
    engine.add(request("b", 400))
    for _ in range(12):
        step = engine.step()
        assert [output.request_id for output in step.outputs] == ["a"]
        assert 0 < step.stats.prompt_rows <= 32


def test_a_short_prompt_overtakes_a_long_one_that_has_begun(tiny_llama):
    engine = make_engine(tiny_llama, max_step_rows=16)
    engine.add(request("a", 400, priority=-5))
    engine.step()
    engine.add(request("b", 8))
    assert [output.request_id for output in engine.step().outputs] == ["b"]


def test_a_latency_limit_sizes_the_chunks(tiny_llama):
    engine = make_engine(tiny_llama, max_token_latency_ms=50)
    engine.scheduler.costs = StepCosts({1: 0.010, 101: 0.110})
    engine.add(request("a", max_tokens=100))
    engine.step()
    engine.add(request("b", 400))
    assert 24 <= engine.step().stats.prompt_rows <= 40  # 40 rows would take the whole 50 ms


def test_priority_orders_the_queue_but_age_overcomes_it(tiny_llama):
    engine = make_engine(tiny_llama, max_num_seqs=1)
    assert order_of_finishing(engine, [request("a", priority=1), request("b")]) == "ba"
    engine.add(request("c", max_tokens=1, priority=10**9))
    engine.sequences["c"].arrived_s -= scheduler.PRIORITY_S * scheduler.MAX_PRIORITY + 1
    engine.add(request("d", max_tokens=1))
    assert [output.request_id for output in engine.step().outputs] == ["c"]


def test_a_repeated_prompt_hits_the_cache_only_under_its_own_salt(tiny_llama):
    engine, first = make_engine(tiny_llama), request("a", 70)
    hits = [answer(engine, replace(first, cache_salt=salt)).cached_tokens for salt in (None, None, "x", "x", "None")]
    assert hits == [0, 63, 0, 63, 0]


def test_twins_that_arrive_together_compute_their_prompt_once(tiny_llama):
    _, stats = drive(make_engine(tiny_llama, max_step_rows=64), [request(f"a{i}", 300) for i in range(4)])
    assert sum(step.prompt_rows for step in stats) < 400


@pytest.mark.parametrize("steps", [0, 1, 8])
def test_an_abort_frees_the_pages_while_queued_in_prefill_or_decoding(tiny_llama, steps):
    engine = make_engine(tiny_llama, [RandomDrafter(259)], max_step_rows=16, tree_rows=8)
    engine.add(request("a", 60, 50))
    for _ in range(steps):
        engine.step()
    engine.abort("a")
    engine.abort("a")
    count_pages(engine)
    step = engine.step()
    assert (step.outputs, step.stats.running, step.stats.waiting, step.stats.used_pages) == ([], 0, 0, 0)


def test_a_context_that_fills_the_whole_pool_ends_with_length(tiny_llama):
    engine = make_engine(tiny_llama, draft=tiny_llama, kv_cache_gb=0.0002, tree_rows=64)
    limit = engine.info.max_model_len
    assert limit == engine.info.kv_pages * 16 - 1
    for room in (0, 2, 30):
        output = answer(engine, request("a", limit - room, 100 if room else 0))
        assert (len(output.tokens), output.finish) == (room, "length")
    assert engine.drafter_set.drafters[-1].name == "model"
    with pytest.raises(RequestError, match=f"maximum context length is {limit} tokens"):
        engine.add(request("b", limit))


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"max_model_len": 9999}, "512 positions"), ({"max_model_len": 512, "kv_cache_gb": 1e-4}, "raise kv_cache_gb")],
)
def test_a_context_that_cannot_be_had_is_refused_at_start(tiny_llama, settings, named):
    with pytest.raises(UserError, match=named):
        make_engine(tiny_llama, **settings)


@pytest.mark.parametrize("method", ["can_expand", "expand", "commit", "release"])
def test_a_drafter_that_fails_is_dropped_and_the_answer_stands(tiny_llama, method, caplog):
    def fail(*_):
        raise RuntimeError("a secret prompt")

    broken = RandomDrafter(259)
    setattr(broken, method, fail)
    engine, asked = make_engine(tiny_llama, [broken]), request("a", max_tokens=20)
    assert answer(engine, asked, drops=["random"]).tokens == answer(make_engine(tiny_llama), asked).tokens
    assert engine.drafter_set.drafters == []
    assert "dropped the random drafter" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(("running", "groups", "sizes"), [(4, 3, [2, 1, 1]), (16, 2, [8, 8]), (5, 4, [2, 1, 1, 1])])
def test_every_stage_gets_a_group_of_the_running_requests(tiny_llama, running, groups, sizes):
    engine, in_flight, planned = make_engine(tiny_llama, kv_cache_gb=0.02), [], []
    for name in "abcdefghijklmnop"[:running]:
        engine.add(request(name))
    engine.step()
    for started in range(groups):
        planned.append(len(group := engine.scheduler.plan(in_flight, groups, started).sequences))
        in_flight += group
    assert planned == sizes and len(set(in_flight)) == running


def test_a_prompt_among_stages_goes_in_chunks_that_take_as_long_as_the_other_group(tiny_llama):
    engine = make_engine(tiny_llama, kv_cache_gb=0.02)
    engine.scheduler.costs = StepCosts({1: 1.0, 8: 1.1, 16: 1.95, 32: 3.9})
    for name in "abcdefghijklmno":
        engine.add(request(name))
    engine.step()
    engine.add(request("p", 200))
    first = engine.scheduler.plan((), 2, 0)
    second = engine.scheduler.plan(first.sequences, 2, 1)
    assert [(len(plan.decoding), plan.prompt_rows) for plan in (first, second)] == [(0, 17), (15, 0)]
