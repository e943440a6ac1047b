"""Messages from each pipeline stage to the next, and from the last back to the first, over torch.distributed.

gloo sends nothing until it has heard that the receiver is ready, which would cost a slow link one more round trip. So a
message is cut into frames, for which the receiver has always asked already. A frame may be shorter than its buffer.
"""

import hmac
import io
import pickle
import struct
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

FRAME_BYTES, FRAMES = 1 << 20, 16
HEADER = struct.Struct("<32sQ")  # the signature and the size of what follows
MOST_BYTES = 1 << 36


class RingError(RuntimeError):
    """A neighbour has ended, has been silent for too long, or is no member of the group."""


class Ring:
    """The process group must have been joined. `key` is a secret of its members, with which they sign each message."""

    def __init__(self, key: bytes, device: torch.device) -> None:
        self.key, self.device, self.rank, size = key, device, dist.get_rank(), dist.get_world_size()
        self.before, self.after = (self.rank - 1) % size, (self.rank + 1) % size
        self.sent = self.received = 0
        self.sending: list[Any] = []
        self.frames = deque(self.ask_for(torch.empty(FRAME_BYTES, dtype=torch.uint8)) for _ in range(FRAMES))
        # NCCL runs a pair's transfers in order, so with two stages a reply would wait behind the next step.
        forth, back = (dist.new_group(backend="nccl") if device.type == "cuda" else None for _ in range(2))
        self.inward, self.outward = forth if self.rank else back, forth if self.after else back

    def ask_for(self, frame: Tensor) -> tuple[Tensor, Any]:
        return frame, dist.irecv(frame, self.before)

    def signature(self, sender: int, count: int, body: memoryview) -> bytes:
        signer = hmac.new(self.key, b"%d %d " % (sender, count), "sha256")
        signer.update(body)
        return signer.digest()

    def send(self, message: object) -> None:
        """It waits only for the message before to have left. A GPU's tensors must not change until they have too."""
        buffer, on_device = io.BytesIO(), list[Tensor]()

        def place(value: object) -> object:
            if not isinstance(value, Tensor):
                return None
            if value.is_cpu:
                return value.numpy()
            on_device.append(value.contiguous())
            return value.shape, value.dtype

        buffer.seek(HEADER.size)
        pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = place  # type: ignore[method-assign]
        pickler.dump(message)
        whole = buffer.getbuffer()
        body, self.sent = whole[HEADER.size :], self.sent + 1
        HEADER.pack_into(whole, 0, self.signature(self.rank, self.sent, body), len(body))
        try:
            self.flush()
            frames = torch.frombuffer(whole, dtype=torch.uint8).split(FRAME_BYTES)
            self.sending = [dist.isend(frame, self.after) for frame in frames]
            for tensor in on_device:
                dist.isend(tensor, self.after, self.outward)
        except RuntimeError as error:
            raise RingError(f"pipeline stage {self.after} has ended, or its link is cut") from error

    def flush(self) -> None:
        while self.sending:
            self.sending.pop().wait()

    def receive(self, patience: timedelta) -> Any:
        """Nothing is unpickled before its signature has been checked."""
        whole, end = bytearray(), MOST_BYTES
        try:
            while len(whole) < end <= MOST_BYTES:
                frame, work = self.frames.popleft()
                work.wait(patience)
                if not whole:
                    end = HEADER.size + HEADER.unpack_from(frame.numpy().data)[1]
                whole += frame.numpy().data[: end - len(whole)]
                self.frames.append(self.ask_for(frame))
        except RuntimeError as error:
            raise RingError(f"pipeline stage {self.before} has ended, or is silent") from error
        body, self.received = memoryview(whole)[HEADER.size :], self.received + 1
        if not hmac.compare_digest(HEADER.unpack_from(whole)[0], self.signature(self.before, self.received, body)):
            raise RingError(f"a message in the place of pipeline stage {self.before}'s is not from this group")
        unpickler = pickle.Unpickler(io.BytesIO(body))
        unpickler.persistent_load = self.tensor_at  # type: ignore[method-assign]
        return unpickler.load()

    def tensor_at(self, place: Any) -> Tensor:
        if not isinstance(place, tuple):
            return torch.from_numpy(place)
        dist.recv(tensor := torch.empty(place[0], dtype=place[1], device=self.device), self.before, self.inward)
        return tensor
