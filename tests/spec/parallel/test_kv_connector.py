from dataclasses import replace

import pytest
import torch

from draftwood.spec.errors import RequestError
from draftwood.spec.parallel.kv_connector import KVConnector
from draftwood.spec.parallel.kv_transfer import Export, Import
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from tests.engines import answer, count_pages, make_engine


@pytest.fixture(scope="module", params=["auto", "int8"])
def pair(uneven, head, request):
    settings = {"draft": head, "kv_cache_dtype": request.param, "tree_rows": 4, "kv_cache_gb": 0.001}
    return [KVConnector(make_engine(uneven, **settings)) for _ in range(2)]


def finish(connector, request):
    connector.add(request)
    while not connector.idle:
        outputs = connector.step().outputs
    count_pages(connector.engine)
    return outputs[0]


def prompt_of(length, start):
    return [(start + 7 * n) % 259 for n in range(length)]


@pytest.mark.parametrize(("length", "known"), [(5, 0), (16, 0), (47, 0), (64, 0), (81, 35), (40, 40)])
def test_an_imported_prompt_is_not_computed_and_gives_the_same_bits(pair, length, known):
    (sender, receiver), prompt = pair, prompt_of(length, length)
    if known:
        finish(receiver, Export(id="earlier", prompt=prompt[:known]))
    payload = finish(sender, Export(id="out", prompt=prompt)).payload
    receipt = finish(receiver, Import(id="in", prompt=prompt, payload=payload))
    assert receipt.cached_tokens == (length // 16 - known // 16) * 16
    assert receiver.pool.free == receiver.pool.size

    target, draft = receiver.pack(Export(id="look", prompt=prompt)).parts
    assert known or ((target == payload.parts[0]).all() and (draft == payload.parts[1]).all())
    request = Request(id="a", prompt=prompt, max_tokens=10, logprobs=3, sampling=SamplingParams(temperature=1))
    moved, fresh = answer(receiver.engine, request), answer(sender.engine, replace(request, cache_salt="fresh"))
    assert moved.cached_tokens == max(length // 16 * 16 - 1, 0)
    assert (moved.tokens, moved.logprobs) == (fresh.tokens, fresh.logprobs)


def test_a_full_pool_takes_no_pages_from_running_requests(pair, monkeypatch):
    (sender, receiver), prompt = pair, prompt_of(64, 200)
    payload = finish(sender, Export(id="out", prompt=prompt)).payload
    before = receiver.engine.caches[0].data.clone()
    with monkeypatch.context() as full:
        full.setattr(type(receiver.pool), "free", 3)
        assert finish(receiver, Import(id="in", prompt=prompt, payload=payload)).cached_tokens == 0
    assert torch.equal(before, receiver.engine.caches[0].data)


def test_pages_of_another_layout_are_refused(pair):
    payload = finish(pair[0], Export(id="out", prompt=prompt_of(32, 1))).payload
    with pytest.raises(RequestError, match="layout"):
        pair[1].add(Import(id="in", prompt=prompt_of(32, 1), payload=payload._replace(layout="another")))
