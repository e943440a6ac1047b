import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from draftwood.cli import main
from draftwood.evals.selftest import roofline
from draftwood.evals.selftest.generation import generation_error
from draftwood.verify_kernels import triton
from draftwood.verify_kernels.reference import ReferenceCache, ReferenceKernels


@pytest.fixture(autouse=True)
def small_roofline(monkeypatch):
    monkeypatch.setattr(roofline, "roofline", partial(roofline.roofline, outputs=64, context=64))


def test_this_machines_own_back_end_passes(capsys):
    assert main(["selftest", "--threads", "1"]) == 0
    out = capsys.readouterr().out
    assert len(re.findall(r" ok  +error", out)) >= 13
    assert "roofline" in out and out.endswith("all checks passed\n")


def test_a_commit_that_moves_nothing_is_caught(monkeypatch, capsys):
    class Broken(ReferenceCache):
        def move(self, sources, targets):
            pass

    real = ReferenceKernels().kv_cache
    kernels = ReferenceKernels()
    kernels.kv_cache = lambda *shape: Broken(real(*shape).data)
    monkeypatch.setattr("draftwood.verify_kernels.backends.load_kernels", lambda *_: kernels)
    assert main(["selftest"]) == 1
    out = capsys.readouterr().out
    assert re.search(r"tree attention and commit +FAILED", out)
    assert re.search(r"drafted by a model +FAILED", out)
    assert re.search(r"product and residual +ok", out)


def test_a_sampler_that_ignores_the_noise_is_caught():
    kernels = ReferenceKernels()
    kernels.sample = lambda logits, how, position: int(logits.argmax())
    assert generation_error(kernels, "head", tokens=5) > 0.5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--compile-for", "sm_35"], "the targets are sm_80"),
        (["--benchmark", "--device", "cpu"], "needs a GPU"),
        (["--device", "cuda:99"], "no device cuda:99"),
        (["--threads", "0"], "above 0"),
    ],
)
def test_a_wrong_flag_gets_one_clear_line(flags, words, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # compiling unsets TRITON_INTERPRET
    assert main(["selftest", *flags]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_within_shared_memory(target):
    command = [sys.executable, "-m", "draftwood", "selftest", "--compile-for", target]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    source = "".join(file.read_text() for file in Path(triton.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"gpu\.launch\(\s*_(\w+)", source))
    assert set(re.search(r"variants of (.*)", result.stdout)[1].split(", ")) == launched


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_gpu_passes_in_its_other_precisions(dtype):
    assert main(["selftest", "--dtype", dtype]) == 0
