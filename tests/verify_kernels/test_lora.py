import pytest
import torch

from draftwood.evals.selftest.kernels import random_norm
from draftwood.evals.selftest.layers import experts_error, lora_error, random_loras
from draftwood.verify_kernels.cpu.backend import CpuKernels
from draftwood.verify_kernels.interface import LoraMapping


@pytest.mark.parametrize(("rows", "role"), [(1, "down"), (19, "qkv"), (7, "gate"), (260, "qkv")])
def test_each_row_gets_its_own_adapters_update(kernels, rows, role):
    assert lora_error(kernels, rows, role) < 1e-5


def test_ranks_may_differ_and_pass_a_tile(kernels):
    assert lora_error(kernels, 14, "gate", ranks=(1, 130), inputs=70) < 1e-5


def test_adapters_add_little_error_to_rounded_weights(kernels):
    assert lora_error(kernels, 13, "qkv", "int8") < 0.02


def test_each_route_gets_its_rows_update_to_its_expert(kernels):
    assert experts_error(kernels, 5, shared=1, ranks=(4, 0, 17)) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "quantize"), [(torch.float32, "none"), (torch.float16, "none"), (torch.bfloat16, "int8")], ids=str
)
def test_a_rows_bits_do_not_depend_on_the_others_and_the_bases_rows_keep_theirs(isa, dtype, quantize):
    kernels, x = CpuKernels(dtype, threads=2, isa=isa), torch.randn(230, 90)
    layer = kernels.linear(torch.randn(100, 90), torch.randn(100), norm=random_norm(90), gated=True, quantize=quantize)
    plain, ids = layer(x), torch.randint(4, [230]).repeat_interleave(torch.randint(1, 9, [230]))[:230]
    layer.add_loras(mapping := LoraMapping(3, ids), random_loras((16, 5, 24), [50, 50], 90))
    together = layer(x)
    assert (together == plain).all(1).equal(ids == 0)
    for row in range(230):
        mapping.ids = ids[row : row + 1]
        assert layer(x[row : row + 1]).equal(together[row : row + 1])
