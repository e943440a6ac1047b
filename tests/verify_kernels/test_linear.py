import pytest
import torch
from torch.testing import assert_close

from draftwood.verify_kernels.cpu.backend import CpuKernels
from draftwood.verify_kernels.errors import UnsupportedError
from draftwood.verify_kernels.interface import Norm, Pick
from draftwood.verify_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
SHAPES = [(1, 1, 1), (3, 33, 65), (13, 70, 200), (29, 96, 128)]  # rows, outputs, inputs
FORMATS = {  # dtype, quantize, relative error
    "float32": (torch.float32, "none", 1e-6),
    "bfloat16": (torch.bfloat16, "none", 2.5e-3),
    "float16": (torch.float16, "none", 3e-4),
    "int8": (torch.float32, "int8", 1.1e-2),
    "int6": (torch.float32, "int6", 2.6e-2),
    "int5": (torch.float32, "int5", 5e-2),
    "int4": (torch.float32, "int4", 9e-2),
}


def error(got, expected):
    return float((got - expected).double().norm() / expected.double().norm())


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("gated", [False, True])
def test_a_fused_layer_matches_the_reference(kernels, rows, outputs, inputs, gated):
    weight, bias = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5, torch.randn(outputs * (1 + gated))
    x, gain, residual = torch.randn(rows, inputs), torch.randn(inputs), torch.randn(rows, outputs)
    expected = REFERENCE.linear(weight, bias, norm=Norm(gain, 1e-5), gated=gated)(x)
    layer = kernels.linear(weight, bias, norm=Norm(gain.to(kernels.device), 1e-5), gated=gated)
    assert_close(layer(x.to(kernels.device)).cpu(), expected, atol=2e-5, rtol=2e-5)
    if not gated:
        added = layer(x.to(kernels.device), residual.to(kernels.device, copy=True))
        assert_close(added.cpu(), expected + residual, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("scale", [0.0, 1e-12, 1.0, 1e12])
def test_the_norm_matches_the_reference(kernels, scale):
    x, gain = torch.randn(3, 70) * scale, torch.randn(70)
    got = kernels.rms_norm(x.to(kernels.device), Norm(gain.to(kernels.device), 1e-6))
    assert_close(got.cpu(), REFERENCE.rms_norm(x, Norm(gain, 1e-6)))


def test_the_gate_holds_far_from_zero(kernels):
    x = torch.tensor([[-1e4], [-200.0], [-20.0], [0.0], [20.0], [200.0], [1e4]])
    got = kernels.linear(torch.ones(2, 1), gated=True)(x.to(kernels.device))
    assert_close(got.cpu(), torch.nn.functional.silu(x) * x)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_as_close_as_its_bits_allow(isa, name):
    dtype, quantize, most = FORMATS[name]
    weight, x = torch.randn(150, 300), torch.randn(200, 300)
    x[:, 7] *= 300  # an outlier channel, as real models have
    assert error(CpuKernels(dtype, 1, isa).linear(weight, quantize=quantize)(x), x @ weight.T) < most


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, name):
    dtype, quantize, _ = FORMATS[name]
    kernels, x = CpuKernels(dtype, 3, isa), torch.randn(205, 100)
    layer = kernels.linear(torch.randn(90, 100), norm=Norm(torch.randn(100), 1e-5), gated=True, quantize=quantize)
    whole = layer(x)
    kernels.native.set_threads(1)
    for count in range(1, 27):
        assert torch.equal(layer(x[count : 2 * count]), whole[count : 2 * count])


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1.0, 1e18])
@pytest.mark.parametrize("sign", [1, -1])
def test_int8_does_not_saturate_when_every_byte_is_at_its_limit(isa, scale, sign):
    spikes = torch.zeros(4, 4096)
    spikes[:, ::64] = 1  # the rotation turns a spike into a block of equal values
    got = CpuKernels(threads=1, isa=isa).linear(spikes, quantize="int8")(spikes * scale * sign)
    assert_close(got, torch.full((4, 4), 64 * scale * sign), atol=0, rtol=1e-5)


@pytest.mark.parametrize("quantize", ["int8", "int6", "int4"])
def test_no_sum_overflows_when_an_input_lines_up_with_a_weight(isa, quantize):
    """Once rotated, each row crowds its length into a few places, and meets itself and its opposite."""
    signs = torch.tensor(pytest.importorskip("scipy.linalg").hadamard(64), dtype=torch.float32)
    crowded = torch.randn(600, 64).sign() * (torch.rand(600, 64) < torch.rand(600, 1))
    crowded[:200], crowded[:, 0] = crowded[:200].abs(), 1
    crowded[::2, 2::4] = crowded[::2, 3::4] = 0
    rows = crowded @ signs / 8
    layer = CpuKernels(threads=1, isa=isa).linear(rows, quantize=quantize)
    for sign in (1, -1):
        got = layer(sign * rows).diagonal()
        assert_close(
            got, sign * crowded.square().sum(1), atol=0, rtol={"int8": 0.02, "int6": 0.05, "int4": 0.15}[quantize]
        )


@pytest.mark.parametrize("name", FORMATS)
def test_replaced_rows_equal_a_layer_built_with_them(isa, name):
    dtype, quantize, _ = FORMATS[name]
    kernels, weight, x = CpuKernels(dtype, 1, isa), torch.randn(70, 100), torch.randn(5, 100)
    layer, rows = kernels.linear(weight, quantize=quantize), [69, 0, 33]
    weight[rows] = torch.randn(3, 100) * 50
    layer.replace_rows(rows, weight[rows])
    assert torch.equal(layer(x), kernels.linear(weight, quantize=quantize)(x))


def test_a_tensor_of_the_wrong_shape_never_reaches_the_native_code(native):
    layer = CpuKernels(threads=1).linear(torch.randn(8, 8))
    for x in (torch.randn(2, 9), torch.randn(2, 8).double(), torch.randn(8, 2).T):
        with pytest.raises(ValueError, match="expected contiguous float32"):
            layer(x)


def test_fp8_on_a_cpu_is_refused_by_name(native):
    with pytest.raises(UnsupportedError, match="fp8 weights"):
        CpuKernels(threads=1).linear(torch.randn(8, 8), quantize="fp8")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [1, 37, 64])
def test_gathered_rows_are_widened_normed_joined_and_scaled(kernels, dtype, width):
    table, other = torch.randn(9, width).to(kernels.device, dtype), torch.randn(4, 5, device=kernels.device)
    gain, scale = torch.randn(5, device=kernels.device), torch.randn(2 * width + 5, device=kernels.device)
    rows, more = [8, 0, 8, 3], torch.tensor([1, 2, 8, 0], device=kernels.device)
    got = kernels.gather(Pick(table, rows), Pick(other, None, Norm(gain, 1e-6)), Pick(table, more), scale=scale)
    normed = torch.nn.functional.rms_norm(other, (5,), gain, 1e-6)
    assert_close(got, torch.cat([table[rows], normed, table[more]], 1) * scale)
    assert kernels.gather(Pick(other)).data_ptr() != other.data_ptr()


@pytest.mark.parametrize("row", [-1, 9])
def test_a_row_outside_its_table_is_an_error_on_a_cpu(native, row):
    with pytest.raises(IndexError):
        CpuKernels(threads=1).gather(Pick(torch.zeros(9, 4), [row]))
