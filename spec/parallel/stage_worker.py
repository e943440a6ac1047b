"""A pipeline stage after the first. It carries out the orders that come round the ring, and passes them on."""

import os
import time
from collections.abc import Collection
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.lora_modules import read_loras
from draftwood.spec.models.model import LoraIds
from draftwood.spec.parallel.kv_transfer import PageData
from draftwood.spec.parallel.page_data import read_pages, write_pages
from draftwood.spec.parallel.ring import Ring, RingError
from draftwood.spec.parallel.stage import Activations, Stage, drafted_rows, sampled_digest
from draftwood.spec.parallel.stage_graphs import LaterStageGraphs
from draftwood.spec.runners.cuda_graph.input_buffers import Shape
from draftwood.spec.scheduling.pool_size import pool_sizes
from draftwood.spec.utils import hub
from draftwood.verify_kernels.backends import load_kernels
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.errors import UnsupportedError

FOR_EVER = timedelta(days=3650)  # a server may be idle, and a stage ends with the first one's process


class StageSettings(NamedTuple):
    rank: int
    config: EngineConfig
    dtype: torch.dtype
    max_len: int
    commits: dict[str, str]  # of the hub's repositories, so that every machine reads the same files
    key: bytes


class Message(NamedTuple):
    """Every stage calls these methods in turn. The last also takes `carried`, and returns what goes on in its place."""

    orders: list[tuple[str, tuple[Any, ...]]]
    carried: Any


class StageWorker:
    @torch.inference_mode()
    def __init__(self, settings: StageSettings) -> None:
        self.rank, self.config, dtype, self.max_len, commits, self.key = settings
        hub.commits.update(commits)
        config = self.config
        self.kernels = load_kernels(config.backend, config.device, dtype, config.threads)
        self.checkpoint = Checkpoint.from_config(config)
        self.stage = Stage(
            self.checkpoint, self.kernels, self.rank, config.pipeline_parallel_size, self.max_len, config.quantize
        )
        if adapters := read_loras(config, self.checkpoint):
            self.stage.add_loras(adapters)
        self.model, self.graphed = self.stage.model, list[LaterStageGraphs]()

    @torch.inference_mode()
    def serve(self) -> None:
        """Until the process ends. That closes its links, so a fault reaches the first stage at once."""
        ring = Ring(self.key, self.kernels.device)
        try:
            while message := ring.receive(FOR_EVER):
                message = message._replace(carried=self.carry_out(message))
                ring.send(message if ring.after else message.carried)
            ring.send(None)
            ring.flush()
            self.graphed.clear()
            dist.destroy_process_group()
        except RingError as error:
            raise SystemExit(f"pipeline stage {self.rank}: {error}") from None
        os._exit(0)

    def carry_out(self, message: Message) -> Any:
        if isinstance(message.carried, UserError):
            return message.carried
        *earlier, (last, last_arguments) = message.orders
        try:
            for method, arguments in earlier:
                getattr(self, method)(*arguments)
            return getattr(self, last)(*last_arguments, message.carried)
        except (UserError, UnsupportedError) as error:
            return UserError(f"pipeline stage {self.rank}: {error}")

    def compare(self, digest: str, _: None) -> None:
        if digest != sampled_digest(self.checkpoint):
            raise UserError(f"its machine has other weights or settings under the name {self.config.model}")

    def fit_pool(self, kv_dtype: str, most: tuple[int, int]) -> tuple[int, int]:
        model, device = self.model, self.kernels.device
        page_bytes = model.page_bytes(kv_dtype)
        pages, slots = pool_sizes(self.config, device, self.max_len, page_bytes or 1, model.state_bytes)
        return min(most[0], pages), min(most[1], slots) if model.state_bytes else most[1]

    def allocate(self, pages: int, kv_dtype: str, state_slots: int, _: None) -> None:
        self.model.allocate(pages, kv_dtype, state_slots)

    def forward(
        self,
        slot: int,
        tokens: list[int],
        sequences: list[Rows],
        aux_layers: Collection[int],
        lora_ids: LoraIds,
        carried: Activations,
    ) -> Activations:
        start_s, batch = time.perf_counter(), Batch.of(sequences, self.kernels.device)
        self.stage.run(tokens, batch, aux_layers, lora_ids, carried)
        self.stage.set_aside(slot, batch, drafted_rows(sequences))
        self.kernels.synchronize()
        carried.busy_s += time.perf_counter() - start_s
        return carried

    def move_keys(self, sources: list[int], targets: list[int]) -> None:
        self.model.move_keys(sources, targets)

    def commit_states(self, slot: int, paths: Tensor) -> None:
        self.model.commit_states(self.stage.restore(slot), paths)

    def copy_state(self, source: int, target: int) -> None:
        self.model.copy_state(source, target)

    def read_pages(self, pages: list[int], parts: list[PageData]) -> list[PageData]:
        return [*parts, *(read_pages(cache, pages) for cache in self.model.caches)]

    def write_pages(self, pages: list[int], parts: list[PageData]) -> list[PageData]:
        for cache, part in zip(self.model.caches, parts, strict=False):
            write_pages(cache, pages, part)
        return parts[len(self.model.caches) :]

    def open_graphs(self, batch_size: int, rows: int, max_len: int) -> None:
        self.graphed.append(LaterStageGraphs(self.stage, len(self.graphed), batch_size, rows, max_len))

    def replay(
        self, slot: int, shape: Shape, aux_layers: frozenset[int], block: Tensor, pages: Tensor, carried: Activations
    ) -> Activations:
        return self.graphed[slot].replay(shape, aux_layers, block, pages, carried)

    def keep_paths(self, slot: int, moves: Tensor, paths: Tensor) -> None:
        self.graphed[slot].keep_paths(moves, paths)
