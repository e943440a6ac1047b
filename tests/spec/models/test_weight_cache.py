"""A start from the cache of packed weights gives the bits of one without it."""

import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers.loader import caching_weights
from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels import identity
from draftwood.verify_kernels.cpu.backend import CpuKernels, CpuLinear
from draftwood.verify_kernels.cpu.machine import instruction_sets
from tests.engines import answer, make_engine
from tests.families import tiny_family
from tests.heads import random_token_map
from tests.models import edit_tensors, tiny_model
from tests.spec.models.test_adapter import adapt
from tests.spec.models.test_quantization import SHAPE, compress


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(monkeypatch):
    """Returns an answer's logprobs, and how many layers were packed."""
    pack, packed = CpuLinear.pack, []
    monkeypatch.setattr(CpuLinear, "pack", lambda *arguments: packed.append(pack(*arguments)))
    monkeypatch.setattr("draftwood.spec.scheduling.costs.PROBE_BUDGET_S", 0)

    def run(model, cache=True, quantize="int8", **settings):
        packed.clear()
        monkeypatch.setenv("DRAFTWOOD_CACHE_GB", "1" if cache else "0")
        engine = make_engine(model, quantize=quantize, max_model_len=32, **settings)
        request = Request(id="a", prompt=list(range(3, 259, 13)), max_tokens=1, prompt_logprobs=3)
        return answer(engine, request).prompt_logprobs, len(packed)

    return run


@pytest.mark.parametrize("family", ["biases", "gpt-oss", "general", "quantised"])
def test_a_second_start_packs_nothing(tmp_path, start, family):
    model = tmp_path / "model"
    if family == "general":
        tiny_model(model, "gpt2")
    elif family == "quantised":
        tiny_model(model, **SHAPE)
        compress(model, "W4A16_ASYM")
    else:
        tiny_family(model, family)
    for quantize, dtype in [("none", "float32"), ("none", "float16"), ("int8", "float32"), ("int4", "float32")]:
        expected, first, second = (start(model, cache, quantize, dtype=dtype) for cache in (False, True, True))
        assert expected[1] and first[0] == expected[0] and second == (expected[0], 0)


@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.layers.1.self_attn.o_proj.bias"])
def test_a_fine_tune_saved_over_the_same_file_with_the_same_date_is_packed_anew(tmp_path, start, name):
    model = tiny_family(tmp_path / "model", "biases")
    before, file = start(model)[0], Path(model, "model.safetensors")
    dates = file.stat().st_atime_ns, file.stat().st_mtime_ns

    def nudge(tensors):
        tensors[name].view(-1)[37] += 0.5
        return tensors

    edit_tensors(file, nudge)
    os.utime(file, ns=dates)
    expected = start(model, cache=False)[0]
    assert expected != before and start(model) == (expected, 1)


def test_a_merged_adapter_shares_only_the_layers_that_it_leaves_alone(tmp_path, tiny_llama, start):
    adapt(tiny_llama, tmp_path / "adapter", target_modules=["down_proj"])
    base = start(tiny_llama)[0]
    assert start(tmp_path / "adapter") == (start(tmp_path / "adapter", cache=False)[0], 4)
    assert start(tiny_llama) == (base, 0)


def test_damaged_entries_are_packed_again_and_mended(root, tiny_llama, start):
    expected, rng = start(tiny_llama)[0], random.Random(0)
    for number, path in enumerate(rng.sample(sorted(root.glob("weights-*")), 6)):
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data))] ^= 4
        path.write_bytes([data, data[: len(data) // 2], rng.randbytes(len(data))][number % 3])
    assert [start(tiny_llama), start(tiny_llama)] == [(expected, 6), (expected, 0)]


def test_a_draft_stays_out_of_the_cache(root, tmp_path, tiny_llama, start):
    start(tiny_llama)
    held = set(root.glob("weights-*"))
    assert start(tiny_llama, draft=tiny_model(tmp_path / "draft", seed=1))[1] and set(root.glob("weights-*")) == held


def test_a_grafts_token_rows_come_back_the_same(root, tiny_llama):
    target, kernels = Checkpoint.open(tiny_llama), CpuKernels(threads=1)
    token_map = random_token_map(target)
    first = token_map.tables(target, kernels, "int8")
    assert not replace(token_map, embed_proj=-token_map.embed_proj).tables(target, kernels, "int8")[0].equal(first[0])
    kernels.linear = pytest.fail
    assert all(map(torch.equal, token_map.tables(target, kernels, "int8"), first))


def packed(weight, isa=None, **options):
    with caching_weights(kernels := CpuKernels(threads=1, isa=isa)):
        return kernels.linear(weight, quantize="int8", **options)


def test_each_instruction_set_build_slice_and_layout_has_an_entry_of_its_own(root, monkeypatch):
    weight = torch.randn(128, 128)
    for isa in instruction_sets():
        packed(weight, isa)
    for other in (weight.T, weight[:, :64], weight[:, 64:], weight.view(64, 256)):
        packed(other)
    packed(weight, gated=True)
    monkeypatch.setattr(identity, "code_digest", lambda module: b"another build")
    packed(weight)
    assert len(os.listdir(root)) == len(instruction_sets()) + 6


def test_weights_that_change_while_they_are_packed_are_not_kept(root, monkeypatch):
    pack = CpuLinear.pack
    monkeypatch.setattr(CpuLinear, "pack", lambda self, weight, bias: pack(self, weight.add_(1), bias))
    packed(torch.randn(64, 64))
    assert not root.exists()
