"""A GPU's start-up, as far as a CPU can follow it."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from draftwood import build_engine
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.evals.gpu.random_model import LLAMA_8B, RandomCheckpoint, random_head
from draftwood.spec.config import EngineConfig
from draftwood.spec.models.model import Model
from draftwood.spec.runners.cuda_graph import build, graphs, in_flight
from draftwood.spec.runners.cuda_graph.buckets import row_bucket, row_buckets
from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers
from draftwood.spec.runners.cuda_graph.packed_buffer import PackedBuffer
from draftwood.spec.runners.cuda_graph.tree_builder import DeviceTreeBuilder
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels.triton.backend import TritonKernels
from draftwood.verify_kernels.triton.device import DeviceProperties
from tests.devices import MixedDevices, OneDevice, check_one_device
from tests.engines import answer, drive
from tests.verify_kernels.triton.marks import slow

DRAFTS = ["off", "lookup", "head", "block", "dflash2", "model"]
SLOW_DRAFTS = [pytest.param(kind, marks=slow) for kind in ("block", "model")]


@pytest.fixture(params=DRAFTS)
def draft(request, head, block, dflash2, folder):
    return {"head": head, "block": block, "dflash2": dflash2, "model": folder}.get(request.param, request.param)


@pytest.mark.parametrize("draft", ["lookup", "head", *SLOW_DRAFTS], indirect=True)
def test_start_up_captures_every_graph_that_requests_need(padded, reference, draft):
    engine = padded(draft=draft, max_num_seqs=2, max_step_rows=64, tree_rows=4, capture=True)
    captured = set(engine.runner.graphed.graphs.replays)
    assert {shape[1] for work, *shape in captured if work.__name__ == "_forward"} == {*row_buckets(1, 64 + 514)}
    requests = [Request(id=str(n), prompt=[5, 80, 9] * n, max_tokens=6) for n in (1, 9)]
    outputs, _ = drive(engine, requests)
    assert [outputs[r.id].tokens for r in requests] == [answer(reference, r).tokens for r in requests]
    assert set(engine.runner.graphed.graphs.replays) == captured


def test_no_operation_mixes_the_hosts_tensors_with_the_devices(folder, draft, monkeypatch):
    meta, quantize = torch.device("meta"), {"off": "int4", "lookup": "fp8", folder: "int8"}.get(draft, "none")

    def launch(gpu, kernel, grid, *args, **options):
        check_one_device(kernel, (args, options, torch.empty(1, device=meta)))

    def fetch(buffer):
        """`meta` holds no values, so the host gets back what it sent, with every root kept."""
        arrays = buffer.arrays(buffer.outbox.clone())
        vars(arrays).get("kept", np.zeros(0)).fill(1)
        return arrays

    monkeypatch.setattr(PackedBuffer, "fetch", fetch)
    monkeypatch.setattr(in_flight, "download", lambda tensor: torch.zeros_like(tensor, device="cpu"))
    monkeypatch.setattr(DeviceProperties, "of", lambda *_: DeviceProperties(processors=100, shared_bytes=100_000))
    monkeypatch.setattr(DeviceProperties, "launch", launch)
    monkeypatch.setattr(build_engine, "load_kernels", lambda *_: TritonKernels(meta, torch.bfloat16))
    monkeypatch.setitem(build.DEFAULT_STEP_ROWS, "meta", 64)
    monkeypatch.setattr(build, "captures", lambda device: True)
    config = EngineConfig(model=folder, draft=draft, quantize=quantize, kv_cache_gb=0.004, max_num_seqs=2)
    how = SamplingParams(temperature=1, repetition_penalty=1.1, logit_bias={4: 1}, bad_words=((7,),))
    with OneDevice():
        engine = build_engine.build_engine(config)
        engine.add(Request(id="a", prompt=[5, 6], max_tokens=9, sampling=how, min_tokens=4, logprobs=2))
        assert not any(engine.step().stats.dropped for _ in range(3))
    assert engine.model.cache.data.is_meta


@torch.inference_mode()
def test_a_draft_pass_for_an_8b_model_takes_at_most_25_launches(monkeypatch):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
            is_view = args and isinstance(out, torch.Tensor) and func.is_view and out.dtype == args[0].dtype
            if not (is_view or "empty" in name):
                launches.append(name)
            return out

    launches, gpu = [], DeviceProperties(processors=132, shared_bytes=227 << 10)
    monkeypatch.setattr(DeviceProperties, "launch", lambda _, kernel, *a, **k: launches.append(kernel.__name__))
    kernels = TritonKernels("meta", torch.bfloat16, gpu)
    checkpoint = RandomCheckpoint.shaped(LLAMA_8B | {"num_hidden_layers": 4}, kernels.device)
    head = Eagle3Model(random_head(checkpoint, kernels.device), Model(checkpoint, kernels, 1024), 1024, "none")
    head.allocate(64)
    builder = DeviceTreeBuilder(head, InputBuffers(kernels.device, 64, 512, 1024), 4)
    for batch_size, depth in product((1, 64), (0, 1)):
        launches.clear()
        with Counting():
            builder.deepen(batch_size, depth)
        assert 10 < len(launches) <= 25, launches


def test_no_step_is_too_large_for_a_graph_or_padded_by_much():
    sizes = row_buckets(1, 4096 + 576)
    assert len(sizes) < 45
    assert all(row_bucket(rows) in sizes and rows <= row_bucket(rows) <= rows * 9 / 8 for rows in range(513, 4673))


def test_the_check_refuses_what_cuda_would():
    on_device, on_host = torch.zeros(3, device="meta"), torch.zeros(3)
    with OneDevice():
        on_device[torch.tensor([0])] + torch.tensor(1.0)
        for mixed in (lambda: on_device * on_host, lambda: on_host[on_device.long()]):
            with pytest.raises(MixedDevices):
                mixed()


def test_each_engine_captures_on_a_stream_of_its_own(monkeypatch):
    streams = []
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    for engine_graphs in (
        graphs.Graphs(torch.device("cuda"), lambda work, pool, stream: streams.append(stream)) for _ in range(2)
    ):
        engine_graphs.run(max, 1, 2)
        engine_graphs.run(max, 3, 4)
    assert streams[0] is streams[1] is not streams[2] is streams[3]
