"""The first pipeline stage's model. To the engine it is a whole one, whose passes can be started and collected later.

Every stage does the same things in the same order, so none has to be waited for until a pass's result is needed.
"""

import secrets
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers.lora import LoraAdapter
from draftwood.spec.models.model import LoraIds, Model, PassResult, Tokens
from draftwood.spec.parallel.kv_transfer import PageData
from draftwood.spec.parallel.ranks import SILENCE_S, Ranks, rank_configs
from draftwood.spec.parallel.ring import Ring, RingError
from draftwood.spec.parallel.stage import Activations, Stage, drafted_rows, sampled_digest, stage_layers
from draftwood.spec.parallel.stage_worker import Message, StageSettings
from draftwood.spec.utils import hub
from draftwood.verify_kernels.backends import load_kernels
from draftwood.verify_kernels.batch import Batch


class Processes(Protocol):
    """The later stages, on this machine or on others. If one of them ends, so does this process."""

    closed: bool

    def start(self, settings: StageSettings, /) -> None: ...

    def join(self) -> None:
        """Wait until they have loaded, and form a gloo group with them. The ring adds NCCL for a GPU's tensors."""

    def close(self) -> None: ...


def leave(processes: Processes, rings: list[Ring]) -> None:
    processes.closed = True
    with suppress(RingError):
        for ring in rings:
            ring.send(None)
    processes.close()


class PipelineModel(Model):
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype, max_len: int) -> None:
        self.checkpoint, self.architecture = checkpoint, checkpoint.architecture  # drafts are made for the whole model
        self.stages, key, rings = config.pipeline_parallel_size, secrets.token_bytes(), list[Ring]()
        stage_layers(self.architecture, self.stages, checkpoint.name)  # so that a refusal comes before any process
        own, *others = [config] * self.stages if config.ray_address else rank_configs(config, self.stages)
        self.kernels = kernels = load_kernels(own.backend, own.device, dtype, own.threads)
        if config.ray_address:
            from draftwood.spec.parallel.ray_stages import RayStages

            others = [replace(config, device=kernels.device.type)] * len(others)
            processes: Processes = RayStages(config.ray_address, others)
        else:
            processes = Ranks("pipeline stage")
        self.close = weakref.finalize(self, leave, processes, rings)
        self.orders: list[tuple[str, tuple[Any, ...]]] = []  # that go with the next message
        self.awaited: deque[list[Any]] = deque()  # a place for the reply to each message, the oldest first
        self.started = self.collected = 0  # passes
        self.graph_slots = count()
        self.link_s = 0.0  # of a round trip, without the stages' work
        try:
            for rank, other in enumerate(others, 1):
                processes.start(StageSettings(rank, other, dtype, max_len, hub.commits, key))
            self.stage = Stage(checkpoint, kernels, 0, self.stages, max_len, config.quantize)
            processes.join()
            self.ring = Ring(key, kernels.device)
            rings.append(self.ring)
            self.send("compare", sampled_digest(checkpoint), carried=None)()
        except BaseException:
            self.close()
            raise

    def __getattr__(self, name: str) -> Any:
        """The tables, the caches and the layers are those of the first stage."""
        return getattr(object.__getattribute__(self, "stage").model, name)

    def order(self, method: str, *arguments: object) -> None:
        """Have each later stage call a method of its `StageWorker`, before whatever it is sent next."""
        self.orders.append((method, arguments))

    def send(self, method: str, *arguments: object, carried: object) -> Callable[[], Any]:
        """Calling the result waits for what the last stage returns."""
        self.ring.send(Message([*self.orders, (method, arguments)], carried))
        self.orders.clear()
        self.awaited.append(reply := list[Any]())
        return partial(self.wait_for, reply)

    def wait_for(self, reply: list[Any]) -> Any:
        while not reply:
            self.awaited.popleft().append(self.ring.receive(timedelta(seconds=SILENCE_S)))
        if isinstance(reply[0], UserError):
            raise reply[0]
        return reply[0]

    def add_loras(self, adapters: Sequence[LoraAdapter]) -> None:
        self.stage.add_loras(adapters)  # the others have read their own

    def fit_pool(self, pages: int, kv_dtype: str, state_slots: int) -> tuple[int, int]:
        return self.send("fit_pool", kv_dtype, carried=(pages, state_slots))()

    def allocate(self, pages: int, kv_dtype: str = "auto", state_slots: int = 1) -> None:
        allocated = self.send("allocate", pages, kv_dtype, state_slots, carried=None)
        self.stage.model.allocate(pages, kv_dtype, state_slots)
        allocated()

    def embed(self, tokens: Tokens) -> Tensor:
        return self.stage.model.embed(tokens)

    def lm_head(self, hidden: Tensor, lora_ids: LoraIds = None) -> Tensor:
        return self.stage.model.lm_head(hidden, lora_ids)

    def run_first(self, tokens: Tokens, batch: Batch, aux_layers: Collection[int], lora_ids: LoraIds) -> Activations:
        self.stage.model.use_loras(lora_ids)
        aux_layers = {*aux_layers, 0} if self.stage.model.reads_embedding else aux_layers
        self.stage.run(tokens, batch, aux_layers, lora_ids, own := Activations(self.embed(tokens), {}))
        return own

    def to_send(self, own: Activations) -> Activations:
        """The first stage's own auxiliary states stay here."""
        return Activations(own.residual, {0: own.aux_states[0]} if self.stage.model.reads_embedding else {})

    def start(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int] = (), lora_ids: LoraIds = None
    ) -> Callable[[], PassResult]:
        slot, self.started = self.started % self.stages, self.started + 1
        own = self.run_first(tokens, batch, aux_layers, lora_ids)
        self.stage.set_aside(slot, batch, drafted_rows(batch.sequences))
        self.kernels.synchronize()
        sent_s, aux_layers = time.perf_counter(), list(aux_layers)
        reply = self.send("forward", slot, tokens, batch.sequences, aux_layers, lora_ids, carried=self.to_send(own))
        is_first = len(self.awaited) == 1

        def collect() -> PassResult:
            waiting_s, is_alone = time.perf_counter(), is_first and len(self.awaited) == 1
            later, now_s, self.collected = reply(), time.perf_counter(), slot
            if is_alone:  # otherwise it has queued, at a stage or here
                self.link_s = max(now_s - sent_s - later.busy_s, 0)
            states = own.aux_states | later.aux_states | {self.architecture.layers: later.residual}
            unseen_s = later.busy_s + self.link_s - (now_s - waiting_s)
            return PassResult(later.residual, {layer: states[layer] for layer in aux_layers}, unseen_s)

        return collect

    def __call__(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int] = (), lora_ids: LoraIds = None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        return self.start(tokens, batch, aux_layers, lora_ids)()[:2]

    def move_keys(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.order("move_keys", sources, targets)
        self.stage.model.move_keys(sources, targets)

    def commit_states(self, batch: Batch, paths: Tensor) -> None:
        """For the pass that was collected last."""
        self.order("commit_states", self.collected, paths)
        self.stage.model.commit_states(self.stage.restore(self.collected), paths)

    def copy_state(self, source: int, target: int) -> None:
        self.order("copy_state", source, target)
        self.stage.model.copy_state(source, target)

    def open_graphs(self, batch_size: int, rows: int, max_len: int) -> int:
        """Have each later stage make buffers for one more step in flight. Returns its slot."""
        self.order("open_graphs", batch_size, rows, max_len)
        return next(self.graph_slots)

    def read_later_pages(self, pages: list[int]) -> list[PageData]:
        return self.send("read_pages", pages, carried=[])()

    def write_later_pages(self, pages: list[int], parts: list[PageData]) -> None:
        self.send("write_pages", pages, carried=parts)()
