import random
from dataclasses import replace

import pytest

from draftwood.drafts.model_free.memory import OutputIndex
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from tests.engines import answer, drive, make_engine

REQUEST = Request(id="a", prompt=[9, 10, 11], max_tokens=60, ignore_eos=True, sampling=SamplingParams(temperature=3))


@pytest.fixture
def engine(tiny_llama):
    return make_engine(tiny_llama, draft="lookup", tree_rows=16, lookup_memory=4096)


def guesses(index, tail, scope=b"a"):
    return [token for token, _ in sorted(index.continuations(scope, tail), key=lambda p: -p.confidence)]


def test_an_output_seen_before_comes_again_in_a_few_steps(engine):
    first = answer(engine, REQUEST)
    outputs, stats = drive(engine, [REQUEST])
    assert outputs["a"].tokens == first.tokens
    assert "memory" not in first.sources
    assert outputs["a"].sources.count("memory") > 45
    assert len(stats) < 10


def test_nothing_is_remembered_unless_asked_for(tiny_llama):
    engine = make_engine(tiny_llama, draft="lookup", tree_rows=16)
    first, second = (answer(engine, REQUEST).sources for _ in range(2))
    assert "memory" not in second
    assert second.count("target") == pytest.approx(first.count("target"), abs=3)  # calibration has moved a little


@pytest.mark.parametrize(("first", "second"), [("a", "b"), ("a", None), (None, "None"), (None, "")])
def test_one_salt_never_meets_the_outputs_of_another(engine, first, second):
    answer(engine, replace(REQUEST, cache_salt=first))
    _, stats = drive(engine, [replace(REQUEST, cache_salt=second)])
    assert "memory" not in {source for step in stats for source, _ in step.drafted}


def test_a_trace_never_shows_a_rejected_guess_from_another_request(engine):
    secret = answer(engine, REQUEST).tokens
    engine.add(replace(REQUEST, prompt=REQUEST.prompt + secret[:10], trace=True))
    drawn = iter([*secret[10:14], *[7] * 60])
    engine.sequences["a"].sampler.choose = lambda *_: next(drawn)
    steps = [engine.step() for _ in range(3)]
    rejecting = steps[1]
    assert len(rejecting.stats.drafted) > len(rejecting.stats.accepted) == 3
    assert [(node.token, node.parent) for node in rejecting.outputs[0].tree] == [
        (secret[11 + at], at) for at in range(-1, 3)
    ]


def test_the_longer_match_wins_and_prompts_are_never_proposed():
    index = OutputIndex(256)
    index.add(b"a", [1, 2, 3, 4, 5], [6])
    index.add(b"a", [9, 9, 3, 4, 5], [7])
    assert guesses(index, [1, 2, 3, 4, 5]) == [6, 7]
    assert guesses(index, [1, 2, 3]) == guesses(index, [4, 5, 6]) == guesses(index, [5]) == []


@pytest.mark.parametrize("capacity", [1, 7, 64, 300])
def test_every_guess_followed_the_same_tokens_lately_under_the_same_salt(capacity):
    rng, index, added, found = random.Random(capacity), OutputIndex(capacity), [], 0
    for _ in range(200):
        scope, output = rng.choice([b"a", b"b"]), rng.choices(range(3), k=rng.randrange(1, 30))
        index.add(scope, [], output)
        added += [(scope, token) for token in [None, *output]]
        tail, recent = rng.choices(range(3), k=10), added[-capacity:]
        for token in guesses(index, tail):
            run = [(b"a", each) for each in [*tail[-3:], token]]
            assert any(recent[at : at + 4] == run for at in range(len(recent)))
            found += 1
    assert found or capacity < 8


@pytest.mark.parametrize("tokens", [-1, 1 << 30])
def test_a_size_past_the_limit_is_refused(tokens):
    with pytest.raises(UserError, match="lookup_memory must be from 0 to 16777216"):
        EngineConfig(lookup_memory=tokens)
