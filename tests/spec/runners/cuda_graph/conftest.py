"""Engines with the CUDA-graph runner. With a GPU they capture real graphs; without one, tapes stand in for those."""

from dataclasses import replace

import pytest
import torch

from draftwood.drafts.eagle3.checkpoint import save_head
from draftwood.evals.gpu.random_model import random_head
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.runners.cuda_graph import build
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.verify_kernels.reference import ReferenceAttention, ReferenceKernels
from draftwood.verify_kernels.triton.backend import TritonKernels
from draftwood.verify_kernels.triton.cache import TritonCache
from tests.drafts.published import block_draft, dflash2_draft
from tests.engines import make_engine
from tests.models import tiny_model
from tests.spec.runners.cuda_graph import tape

ON_GPU = torch.cuda.is_available()


class QuickAttention:
    """The reference, launched like a kernel on a padded batch. Interpreting the real one takes most of a step."""

    def __init__(self, cache, layer, spec):
        self.gpu, self.spec = cache.gpu, spec
        self.inner = ReferenceAttention(cache.data[layer].view(-1, 2, spec.kv_heads, spec.head_dim), spec)

    def __getitem__(self, grid):
        return self.kernel

    def kernel(self, x, batch, out):
        real = batch.slots >= 0
        rows = {name: getattr(batch, name)[real] for name in ("trunks", "branches", "positions", "slots")}
        starts = torch.cat([torch.zeros(1, dtype=torch.int64), real.cumsum(0)])[batch.row_starts]
        used = starts.diff() > 0
        exact = replace(batch, **rows, row_starts=starts.unique(), pages=batch.pages[used])
        if real.any() and out is None:
            self.inner.store(x[real], exact)
        elif real.any():
            out[real] = self.inner(x[real], exact)

    def store(self, kv, batch):
        self.gpu.launch(self, (1,), kv, batch, None)

    def __call__(self, qkv, batch):
        out = qkv.new_zeros(len(qkv), self.spec.heads * self.spec.head_dim)
        self.gpu.launch(self, (1,), qkv, batch, out)
        return out


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=2, max_position_embeddings=128)


@pytest.fixture(scope="session")
def head(folder, tmp_path_factory):
    place = tmp_path_factory.mktemp("head")
    save_head(random_head(Checkpoint.open(folder)), place)
    return str(place)


@pytest.fixture(scope="session")
def block(tmp_path_factory):
    return block_draft(tmp_path_factory.mktemp("block"), markov_rank=8)


@pytest.fixture(scope="session")
def dflash2(tmp_path_factory):
    return dflash2_draft(tmp_path_factory.mktemp("dflash2"))


@pytest.fixture(scope="session")
def reference(folder):
    return make_engine(folder, backend="reference")


@pytest.fixture
def padded(folder, monkeypatch):
    """Makes engines. Unless `whole`, the model's layers are the reference's on a CPU, and the rest is Triton's."""

    def make(drafters=None, whole=False, capture=ON_GPU, model=folder, **settings):
        monkeypatch.setattr(build, "captures", lambda device: capture)
        if not ON_GPU:
            tape.install(monkeypatch)
            monkeypatch.setattr(StepCosts, "measure", lambda *_, **__: StepCosts({1: 5.0, 16: 5.1, 64: 7.0}))
        if not ON_GPU and not whole:
            monkeypatch.setattr(TritonKernels, "linear", ReferenceKernels().linear)
            monkeypatch.setattr(TritonKernels, "rms_norm", ReferenceKernels().rms_norm)
            monkeypatch.setattr(TritonCache, "attention", lambda *args: QuickAttention(*args))
        return make_engine(model, drafters, backend="triton", device="auto", **{"max_num_seqs": 4} | settings)

    return make
