"""The code that an H100 would run for Llama-3.1-8B's shape."""

import re
from pathlib import Path

import pytest
import torch

from draftwood.evals.gpu.random_model import Case
from draftwood.evals.selftest.layers import random_loras
from draftwood.evals.selftest.variants import step_models
from draftwood.verify_kernels import triton
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import AttentionSpec, LoraMapping, Norm
from draftwood.verify_kernels.triton.autotune import typical_call
from draftwood.verify_kernels.triton.linear import TIMED_ROWS
from tests.verify_kernels.triton.marks import slow
from tests.verify_kernels.triton.stub_driver import launches


def attend(kernels, case, kv_dtype="auto", candidates=False):
    attention = kernels.kv_cache(1, 64, 8, 128, kv_dtype).attention(0, AttentionSpec(32, 8, 128, None))
    batch = Batch.of(case.trees(range(case.pages)), kernels.device)
    qkv = torch.empty(case.sequences * case.rows, 6144, device=kernels.device, dtype=kernels.dtype)
    for layer in attention.candidates(len(qkv), batch).values() if candidates else [attention]:
        layer(qkv, batch)


def multiply(kernels, scheme, inputs, sizes=TIMED_ROWS):
    weight = torch.empty(4096, inputs, device=kernels.device)
    for norm in (None, Norm(weight[0], 1e-5)):
        layer = kernels.linear(weight, norm=norm, quantize=scheme)
        for rows in sizes:
            for candidate in layer.candidates(rows).values():
                typical_call(candidate, rows, inputs)()


def adapt(kernels, rank):
    layer = kernels.linear(torch.empty(6144, 4096, device=kernels.device))
    loras = random_loras([rank] * 8, [4096, 1024, 1024], 4096)
    layer.add_loras(mapping := LoraMapping(8), loras)
    for rows in (8, 2048):
        mapping.ids = torch.empty(rows, dtype=torch.int64, device=kernels.device)
        typical_call(layer, rows, 4096)()


def assert_streams(launch):
    """It keeps its sums in registers, and loads its next tiles while it multiplies."""
    assert launch.code.spill_bytes == 0, launch
    assert min(launch.code.prefetch) >= 1, launch


@pytest.mark.parametrize(
    ("case", "kv_dtype", "lanes"),
    [
        (Case(64, 1, 4096), "auto", [16]),
        (Case(32, 8, 4096), "auto", [64]),
        (Case(1, 512, 0), "auto", [128, 64]),
        (Case(64, 1, 4096), "fp8", [64]),
        pytest.param(Case(1, 512, 0), "fp8", [128, 64], marks=slow),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=slow)])
def test_attention_neither_spills_nor_waits_for_its_keys(case, kv_dtype, lanes, dtype):
    launched = launches(attend, case, kv_dtype, only=["_attend"], dtype=dtype)
    assert [launch.options["LANES"] for launch in launched] == lanes
    for launch in launched:
        assert_streams(launch)
        assert launch.code.wgmma == (launch.options["LANES"] >= 64)
        if launch.options["LANES"] <= 64:  # two programs to a processor, which keeps 1 KB for each
            assert 2 * (launch.code.shared_bytes + 1024) <= 228 << 10


@slow
@pytest.mark.parametrize("case", [Case(64, 1, 4096), Case(32, 8, 4096), Case(1, 512, 0)])
def test_every_candidate_of_attention_launches(case):
    launched = launches(attend, case, "auto", True, only=["_attend"])
    assert len({launch.code for launch in launched}) == 5
    assert {launch.code.prefetch for launch in launched} == {(0,), (1,), (2,)}


@slow
@pytest.mark.parametrize("scheme", ["none", "fp8", "int8", "int4"])
@pytest.mark.parametrize("inputs", [4096, 14336])
def test_no_candidate_product_spills_or_waits_for_its_weights(scheme, inputs):
    launched = launches(multiply, scheme, inputs)
    assert not [launch for launch in launched if launch.code.spill_bytes]
    products = [launch for launch in launched if launch.name.endswith(("_product", "_linear"))]
    assert products
    for launch in products:
        assert_streams(launch)
        assert launch.code.wgmma == (scheme != "none")


@slow
@pytest.mark.parametrize("rank", [16, 128])
def test_adapters_kernels_do_not_spill_and_the_first_loads_ahead(rank):
    launched = launches(adapt, rank, only=["_lora_shrink", "_lora_expand"])
    assert [launch.code.spill_bytes for launch in launched] == [0] * 4
    for launch in launched[::2]:
        assert_streams(launch)


@slow
def test_every_kernel_launches_and_none_spills():
    launched = launches(step_models)
    source = "".join(file.read_text() for file in Path(triton.__file__).parent.glob("*.py"))
    assert {launch.name for launch in launched} == set(re.findall(r"gpu\.launch\(\s*(_\w+)", source))
    spilling = [launch for launch in launched if launch.code.spill_bytes]
    assert not {f"{launch.name} {launch.options} {launch.code}" for launch in spilling}
