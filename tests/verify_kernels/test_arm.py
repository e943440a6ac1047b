"""The NEON build, cross-compiled and run under qemu. Needs Debian's g++-aarch64-linux-gnu and qemu-user."""

import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.interface import Norm, SamplingMetadata
from tests.verify_kernels.test_attention import PAGES, make_spec, open_cache, random_branches
from tests.verify_kernels.test_linear import FORMATS, REFERENCE, error

ROOT, COMPILER, EMULATOR = Path(__file__).parents[2], "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = pytest.mark.skipif(not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason="needs qemu and g++")


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    program, cmake = tmp_path_factory.mktemp("arm") / "driver", (ROOT / "CMakeLists.txt").read_text()
    flags = " ".join(re.findall(r"(?:PRIVATE|_neon) (-[^$)]+)", cmake)).split()
    sources = [f"-I{ROOT}/verify_kernels/cpu/native", Path(__file__).with_name("driver.cpp")]
    subprocess.run([COMPILER, "-std=c++20", "-static", "-DISA=neon", *flags, *sources, "-o", program], check=True)

    def run(kernel, *arrays):
        tensors = [t for array in map(torch.as_tensor, arrays) for t in (torch.tensor([array.numel()]), array)]
        given = b"".join(tensor.contiguous().numpy().tobytes() for tensor in tensors)
        done = subprocess.run([EMULATOR, program, kernel], input=given, capture_output=True, check=True, timeout=60)
        return torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)

    run.program = program
    return run


def test_the_build_uses_the_dot_product_instruction(neon):
    assert "sdot" in subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", neon.program], text=True)


@pytest.mark.parametrize("name", FORMATS)
def test_a_gated_layer_matches_the_reference_with_the_same_bits_in_any_batch(neon, name):
    formats = re.findall(r"enum class Format { (.*) }", (ROOT / "verify_kernels/cpu/native/simd.h").read_text())
    number = formats[0].split(", ").index(name)
    weight, gain, x = torch.randn(140, 200) / 14, torch.randn(200), torch.randn(13, 200)

    def layer(rows):
        return neon("linear", [number, rows, 70, 200], torch.arange(140), weight, gain, x[:rows]).view(rows, 70)

    expected, got = REFERENCE.linear(weight, norm=Norm(gain, 1e-5), gated=True)(x), layer(13)
    assert error(got, expected) < 2 * FORMATS[name][2]  # a gate multiplies two rounded products
    assert torch.equal(layer(2), got[:2])


@pytest.mark.parametrize(("number", "most"), [*enumerate([2e-6, 4e-3, 5e-4, 1.2e-2]), (5, 1e-3)])
def test_tree_attention_matches_the_reference_in_each_cache_format(neon, number, most):
    rng, spec, qkv = random.Random(0), make_spec(6, 2, 64), torch.randn(46, 640)
    rows = Rows(rng.sample(range(PAGES), 3), [*range(37), *[37] * 9], [1] * 37 + random_branches(rng, 9))
    batch = Batch.of([rows], qkv.device)
    got = neon("attention", [number, PAGES, 6, 2, 64], spec.rope, qkv, *rows)
    assert error(got.view(46, -1), open_cache(REFERENCE, spec)[1](qkv, batch)) < most


def test_draws_match_the_reference(neon):
    logits = torch.randn(3001) * 2
    expected = [REFERENCE.sample(logits, SamplingMetadata(0.8, 500, 0.9, 0.0, 7), position) for position in range(40)]
    assert neon("draws", logits, torch.arange(40)).tolist() == expected
