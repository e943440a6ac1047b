"""The process of a rank above 0. It has no scheduler, drafter or sampler, and repeats what rank 0's model does."""

import os
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress

import torch
import torch.distributed as dist

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.models.layers.loader import caching_weights
from draftwood.spec.models.layers.lora import LoraAdapter
from draftwood.spec.models.model import LoraIds
from draftwood.spec.parallel.graphs import FollowerGraphs
from draftwood.spec.parallel.kv_transfer import PageData
from draftwood.spec.parallel.page_data import read_pages, write_pages
from draftwood.spec.parallel.ranks import join_group
from draftwood.spec.parallel.shard import Shard, ShardModel
from draftwood.spec.parallel.stage_worker import StageSettings, StageWorker
from draftwood.spec.runners.cuda_graph.input_buffers import Shape
from draftwood.spec.utils.channel import Channel
from draftwood.verify_kernels.backends import load_kernels
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.errors import UnsupportedError


class Follower:
    graphed: FollowerGraphs  # under the CUDA-graph runner

    def __init__(self, channel: Channel, shard: Shard, config: EngineConfig, dtype: torch.dtype, max_len: int) -> None:
        self.channel, self.shard = channel, shard
        self.kernels = load_kernels(config.backend, config.device, dtype, config.threads)
        with caching_weights(self.kernels):
            self.model = ShardModel(shard, self.kernels, max_len, config.quantize)

    def join(self, folder: str) -> None:
        join_group(folder, self.shard.rank, self.shard.ranks, "nccl" if self.kernels.device.type == "cuda" else "gloo")

    def leave(self) -> None:
        if hasattr(self, "graphed"):
            self.forget_graphs()
        dist.destroy_process_group()
        os._exit(0)

    def add_loras(self, adapters: list[LoraAdapter]) -> None:
        self.model.add_loras(adapters)

    def allocate(self, pages: int, kv_dtype: str) -> None:
        self.model.allocate(pages, kv_dtype)

    def forward(self, sequences: list[Rows], lora_ids: LoraIds) -> None:
        device, count = self.kernels.device, sum(len(rows.trunks) for rows in sequences)
        x = torch.empty(count, self.shard.architecture.hidden_size, device=device)
        dist.broadcast(x, 0)
        self.model.use_loras(lora_ids)
        self.model.stack(x, x, Batch.of(sequences, device))

    def move(self, sources: list[int], targets: list[int]) -> None:
        self.model.cache.move(sources, targets)

    def open_graphs(self, batch_size: int, rows: int, max_len: int) -> None:
        self.graphed = FollowerGraphs(self.model, batch_size, rows, max_len)

    def replay(self, shape: Shape, aux_layers: frozenset[int]) -> None:
        self.graphed.forward(shape, aux_layers)

    def move_paths(self, batch_size: int) -> None:
        self.graphed.move_paths(batch_size)

    def forget_graphs(self) -> None:
        self.kernels.synchronize()
        self.graphed.forget_graphs()

    def read(self, pages: list[int]) -> None:
        self.channel.send(read_pages(self.model.cache, pages))

    def write(self, pages: list[int], data: PageData) -> None:
        write_pages(self.model.cache, pages, data)


class LocalStage(StageWorker):
    """A pipeline stage on the first one's machine. Once it has joined, its orders come round the ring."""

    def join(self, folder: str) -> None:
        join_group(folder, self.rank, self.config.pipeline_parallel_size, "gloo")
        self.serve()


def end_with_leader(folder: str) -> None:
    """Rank 0 holds the other end of standard input, which so closes however that process ends."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


@torch.inference_mode()
def follow(channel: Channel) -> None:
    folder, *settings = channel.receive()
    threading.Thread(target=end_with_leader, args=(folder,), daemon=True).start()
    try:
        follower = LocalStage(*settings) if isinstance(settings[0], StageSettings) else Follower(channel, *settings)
    except (UserError, UnsupportedError, OSError) as error:
        channel.send(str(error))
        return
    channel.send(None)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = channel.receive()
            getattr(follower, method)(*arguments)
    end_with_leader(folder)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, while the server still has to drain
        signal.signal(number, signal.SIG_IGN)
    follow(Channel(socket.socket(fileno=int(sys.argv[1]))))
