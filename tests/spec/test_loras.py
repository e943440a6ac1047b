"""Adapters share an engine's batch and pool, and nothing that one of them computed."""

import random
from dataclasses import replace

import pytest

from draftwood.drafts.model_free.memory import MemoryDrafter
from draftwood.spec.errors import RequestError
from draftwood.spec.parallel.kv_connector import KVConnector
from draftwood.spec.parallel.kv_transfer import Export, Import
from draftwood.spec.scheduling.request import Request
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.calibration import hit_kind
from draftwood.spec.speculation.tree import Tree
from tests.adapters import lora_modules
from tests.drafters import RandomDrafter, RightDrafter, WrongDrafter
from tests.engines import answer, drive, make_engine
from tests.families import tiny_family
from tests.spec.parallel.test_kv_connector import finish
from tests.spec.test_exactness import PRECISIONS, random_request, substance

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about the tables
ADAPTERS = {
    "a": {"target_modules": "all-linear", "r": 5},
    "b": {},
    "c": {"target_modules": ["embed_tokens", "lm_head", "up_proj"], "r": 2},
}
NAMES, PROMPT = [None, *ADAPTERS], list(range(10, 60))


@pytest.fixture(scope="module")
def llama(tiny_llama, tmp_path_factory):
    return tiny_llama, lora_modules(tiny_llama, tmp_path_factory.mktemp("loras"), **ADAPTERS)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    base = tiny_family((folder := tmp_path_factory.mktemp("hybrid")) / "base", "qwen3.5 moe", **layers)
    return base, lora_modules(base, folder, **ADAPTERS)


def engine_of(served, drafters=None, **settings):
    return make_engine(served[0], drafters, **{"lora_modules": served[1], "max_model_len": 160} | settings)


def ask(lora, id="", **settings):
    return Request(id=f"{lora}{id}", prompt=PROMPT, lora=lora, ignore_eos=True, **{"max_tokens": 8} | settings)


@pytest.mark.parametrize("seed", [0, 2, 4])  # float32, int8, and a model with states and experts
def test_an_answer_has_the_same_bits_whatever_shares_its_batch(request, seed):
    rng, precision = random.Random(seed), PRECISIONS[seed % 4]
    served = request.getfixturevalue("hybrid" if seed == 4 else "llama")
    stems = [rng.choices(range(259), k=length) for length in (1, 40)]
    requests = [replace(random_request(rng, index, stems), lora=NAMES[index % 4]) for index in range(12)]
    expected = {}
    for name in NAMES:  # on an engine that has no other adapter
        alone = engine_of(served, lora_modules=[own for own in served[1] if own.name == name], **precision)
        expected |= {r.id: answer(alone, replace(r, cache_salt=r.id)) for r in requests if r.lora == name}
    answers = {id: output.tokens for id, output in expected.items()}
    for drafters in ([], [WrongDrafter(answers), RandomDrafter(259, seed), RightDrafter(answers)]):
        shape = {"tree_rows": rng.choice([7, 30]), "max_step_rows": rng.choice([16, 100])}
        engine = engine_of(served, drafters, max_loras=rng.choice([None, 2]), **shape, **precision)
        outputs, stats = drive(engine, requests, lambda: rng.random() < 0.7)
        assert {id: substance(o) for id, o in outputs.items()} == {id: substance(o) for id, o in expected.items()}
        assert any(step.accepted for step in stats) == bool(drafters)


@pytest.mark.parametrize("served", ["llama", "hybrid"])
def test_prefixes_states_and_remembered_text_stay_with_their_adapter(request, served):
    base, modules = request.getfixturevalue(served)
    twins = [modules[0], replace(modules[0], name="twin")]  # these two give the same text
    engine = engine_of((base, twins), [MemoryDrafter(1000)], tree_rows=4)
    for again in (False, True):
        for name in (None, "a", "twin"):
            output = answer(engine, ask(name))
            assert (output.cached_tokens > 0, "memory" in output.sources) == (again, again)


def test_pages_are_handed_over_only_for_the_same_adapter_with_the_same_weights(llama):
    base, (a, b, c) = llama
    sender, receiver = (KVConnector(engine_of((base, own))) for own in ([a, b], [replace(c, name="b"), a]))
    payloads = {name: finish(sender, Export(id="out", prompt=PROMPT, lora=name)).payload for name in "ab"}
    for lora, payload in ((None, "a"), ("b", "a"), ("b", "b")):
        with pytest.raises(RequestError, match="adapter"):
            receiver.add(Import(id="in", prompt=PROMPT, lora=lora, payload=payloads[payload]))
    finish(receiver, Import(id="in", prompt=PROMPT, lora="a", payload=payloads["a"]))
    assert [answer(receiver.engine, ask(name)).cached_tokens for name in (None, "b", "a")] == [0, 0, 47]


def test_max_loras_bounds_a_step_and_holds_up_neither_the_base_nor_anyone_for_long(llama):
    engine = engine_of(llama, max_loras=1)

    def running(*requests):
        for request in requests:
            sequence = Sequence(request, engine.info)
            sequence.arrived_s += 1000  # so that none is overdue, however slow this machine is
            engine.sequences[request.id] = sequence
            engine.scheduler.add(sequence)
        engine.step()
        return sorted(sequence.request.id for sequence in engine.scheduler.running)

    crowd = (ask("b", n) for n in range(9))
    assert running(ask("a", max_tokens=99), *crowd, ask("a", 1), ask(None)) == ["None", "a", "a1"]
    engine.sequences["b0"].arrived_s -= 2000
    assert running(ask("a", 2), ask(None, 2)) == ["None", "None2", "a", "a1"]
    for id in ("a", "a1"):
        engine.abort(id)
    assert "b0" in running() and "a2" not in running()


def test_a_draft_that_suits_one_adapter_is_not_judged_by_another(llama):
    requests = [ask(name, max_tokens=60) for name in "ab"]
    answers = {request.id: answer(engine_of(llama), request).tokens for request in requests}
    engine = engine_of(llama, [RightDrafter(answers | {"b": [3] * 60})], tree_rows=3)
    drive(engine, requests)
    calibration, chances, hits = engine.runner.controller.calibration, [], []
    for request in requests:
        root = Tree(Sequence(request, engine.info)).root
        root.asked, root.child(7).proposals["right"] = ["right"], 0.95
        calibration.rate(root)
        chances.append(root.child(7).chance)
        hits.append(calibration.hit_rates[hit_kind("right", root)])
    assert chances[0] > 0.9 > 0.5 > chances[1]
    assert hits[0] > 0.7 > 0.3 > hits[1]


def test_an_unknown_adapter_is_refused(llama):
    with pytest.raises(RequestError, match="adapter does not exist"):
        engine_of(llama).add(ask(llama[1][0].path))
