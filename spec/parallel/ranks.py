"""The other ranks' processes, as rank 0 holds them.

Orders travel on a socket, where a rank may wait for ever, and tensors through torch.distributed, where it may not. No
rank outlives another: a collective that has lost a member can hang, or return rubbish, so the only safe thing is to
end. The server then starts them all again.
"""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch
import torch.distributed as dist

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.utils.channel import Channel
from draftwood.verify_kernels.backends import find_device
from draftwood.verify_kernels.cpu.machine import usable_cores

if TYPE_CHECKING:
    from draftwood.spec.runners.cuda_graph.graphs import Graphs

log = logging.getLogger(__name__)

SILENCE_S = 120  # a rank that lives but does not answer is given up after this
LEAVING_S = 10  # a rank that was asked to leave is killed after this


def rank_configs(config: EngineConfig, ranks: int) -> list[EngineConfig]:
    """Ranks take neighbouring GPUs, or share out the cores."""
    first = find_device("cpu" if config.backend == "cpu" and config.device == "auto" else config.device)
    if first.type == "cpu":
        return [replace(config, device="cpu", threads=config.threads or max(usable_cores() // ranks, 1))] * ranks
    if (found := torch.cuda.device_count() - first.index) < ranks:
        name = "tensor" if config.tensor_parallel_size > 1 else "pipeline"
        raise UserError(f"{name}_parallel_size is {ranks}, but torch sees only {found} GPUs from {first} on")
    return [replace(config, device=f"cuda:{first.index + rank}") for rank in range(ranks)]


def check_group_is_free() -> None:
    if dist.is_initialized():
        raise UserError("ranks and stages need torch.distributed to themselves, and this process already uses it")


def join_group(folder: str, rank: int, ranks: int, backend: str) -> None:
    """The ranks share a machine, so they meet through a file and listen only on loopback."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    store = dist.FileStore(os.path.join(folder, "store"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=SILENCE_S))


class Ranks:
    def __init__(self, title: str) -> None:
        """`title` is what messages call each."""
        check_group_is_free()
        self.title = title
        self.folder = tempfile.TemporaryDirectory(prefix="draftwood-ranks-")
        self.processes: list[subprocess.Popen[bytes]] = []
        self.channels: list[Channel] = []
        self.closed = False
        self.graphs: WeakSet[Graphs] = WeakSet()  # NCCL cannot end a group while a graph holds its collectives

    def start(self, *settings: object) -> None:
        """Start one more rank, which loads its shard meanwhile."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", f"{__package__}.follower", str(theirs.fileno())]
            self.processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]))
        self.channels.append(Channel(ours))
        self.channels[-1].send((self.folder.name, *settings))

    def join(self, backend: str = "gloo") -> None:
        for rank, channel in enumerate(self.channels, 1):
            try:
                failure = channel.receive()
            except (EOFError, ConnectionError):
                failure = "it ended while loading; is there enough memory?"
            if failure:
                raise UserError(f"{self.title} {rank}: {failure}")
            channel.link.settimeout(SILENCE_S)
        for rank, process in enumerate(self.processes, 1):
            threading.Thread(target=self.watch, args=(rank, process), daemon=True).start()
        self.order("join", self.folder.name)
        join_group(self.folder.name, 0, len(self.channels) + 1, backend)

    def order(self, method: str, *arguments: object) -> None:
        """Have each call a method of its `Follower`."""
        for channel in self.channels:
            channel.send((method, arguments))

    def watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self.closed:
            log.error("%s %d ended with status %d, so the first ends too", self.title, rank, status)
            self.folder.cleanup()
            os._exit(1)  # the main thread may be stuck in a collective

    def close(self) -> None:
        """NCCL ends a group collectively, so the ranks are asked to leave it before they are killed."""
        self.closed = True
        for graphs in self.graphs:
            graphs.replays.clear()
        if dist.is_initialized():
            deadline = threading.Timer(LEAVING_S, self.kill)
            with suppress(RuntimeError):  # Python starts no thread once it is exiting
                deadline.start()
            for channel in self.channels:
                with suppress(OSError):
                    channel.send(("leave", ()))
            dist.destroy_process_group()
            for process in self.processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(LEAVING_S)
            deadline.cancel()
        self.kill()
        for process, channel in zip(self.processes, self.channels, strict=True):
            process.communicate()
            channel.link.close()
        self.folder.cleanup()

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
