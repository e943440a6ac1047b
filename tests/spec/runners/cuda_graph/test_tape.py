"""Every other test here replays tapes, so this shows that a fault in a captured region would fail them."""

import pytest
import torch

from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from tests.spec.runners.cuda_graph.tape import HostAccess, record

READS = {
    "item": lambda x: x[0].item(),
    "branch": lambda x: 1 if x.sum() > 0 else 2,
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "cpu": lambda x: x.cpu(),
    "slice by a value": lambda x: x[: x[1]],
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "index by a list": lambda x: x[[0, 2]],
    "upload": lambda x: x + torch.tensor([1, 2, 3]),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@torch.inference_mode()
def test_a_captured_region_may_not_pass_values_to_or_from_the_host(read):
    x = torch.arange(3)
    with pytest.raises(HostAccess):
        record(lambda: read(x))


def test_a_replay_sees_new_buffers_but_not_new_python():
    x, out, step = torch.zeros(2), torch.zeros(2), [1]
    replay = record(lambda: out.copy_(x + step[0]))
    x[:], step[0] = 10, 5
    replay()
    assert out.tolist() == [11, 11]


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA itself refuses, and leaves its stream unusable")
def test_an_engine_whose_captured_region_reads_a_value_does_not_start(padded, monkeypatch):
    monkeypatch.setattr(GraphedModel, "logits", lambda graphed, *_: int(graphed.inputs.device.budget))
    with pytest.raises(HostAccess):
        padded()
