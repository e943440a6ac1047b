"""A ring's frames and signatures, over a stand-in for gloo. test_pipeline.py has the real one."""

from collections import deque
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from draftwood.spec.parallel import ring
from draftwood.spec.parallel.ring import FRAME_BYTES, FRAMES, Ring, RingError

PATIENCE = timedelta(seconds=1)


@pytest.fixture
def wire(monkeypatch):
    """A ring of one, which hears what is put here."""
    frames = deque()

    def irecv(buffer, _):
        return SimpleNamespace(wait=lambda _: buffer[: len(frames[0])].copy_(frames.popleft()))

    def isend(frame, _):
        frames.append(frame.clone())
        return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr(ring, "dist", SimpleNamespace(get_rank=int, get_world_size=lambda: 1, irecv=irecv, isend=isend))
    return frames


def test_messages_of_any_size_arrive_whole_and_in_order(wire):
    own = Ring(b"key", torch.device("cpu"))
    tensors = [torch.randn(size) for size in (0, 1, FRAME_BYTES // 4, (FRAMES + 1) * FRAME_BYTES // 4, 3)]
    for tensor in tensors:
        own.send({"x": tensor})
    assert all(own.receive(PATIENCE)["x"].equal(tensor) for tensor in tensors)


@pytest.mark.parametrize("fault", ["another group", "a changed byte", "a repeat", "junk"])
def test_only_the_groups_own_next_message_is_unpickled(wire, fault, monkeypatch):
    own = Ring(b"key", torch.device("cpu"))
    (Ring(b"other", own.device) if fault == "another group" else own).send("hello")
    if fault == "a repeat":
        wire.append(wire[0].clone())
        assert own.receive(PATIENCE) == "hello"
    elif fault != "another group":
        wire[0][-3 if fault == "a changed byte" else slice(None)] = 255
    monkeypatch.setattr(ring.pickle, "Unpickler", None)
    with pytest.raises(RingError, match="not from this group"):
        own.receive(PATIENCE)
