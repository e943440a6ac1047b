"""A decoder of any family. One definition serves every device and every kind of step."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers import Layer
from draftwood.spec.models.layers.gated_delta import GatedDeltaLayer
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.lora import AdaptedEmbedding, LoraAdapter, LoraSet
from draftwood.spec.models.layers.weights import Projection
from draftwood.spec.outputs import LoraInfo
from draftwood.verify_kernels.batch import Batch, upload
from draftwood.verify_kernels.codes import Table, widened
from draftwood.verify_kernels.interface import (
    Attention,
    AttentionSpec,
    Block,
    GatedDeltaSpec,
    Kernels,
    KVCache,
    LoraMapping,
    Pick,
    Recurrence,
    Sublayer,
)

progress = logging.getLogger("draftwood.progress")

Tokens = Tensor | list[int]
LoraIds = Tensor | list[int] | None  # each row's adapter, or 0 for the base alone


class PassResult(NamedTuple):
    hidden: Tensor
    aux_states: dict[int, Tensor]
    unseen_s: float = 0.0  # of the pass's time in other processes, what this one did not spend waiting


def load_model(checkpoint: Checkpoint, kernels: Kernels, max_len: int, quantize: str = "none") -> "Model":
    return (checkpoint.architecture.model_class or Model)(checkpoint, kernels, max_len, quantize)


class Model:
    """Loaded in two steps, because the KV cache is sized from the memory that the weights leave."""

    caches: list[KVCache]  # one for each of `architecture.kv_layers`
    recurrences: list[Recurrence]
    state_slots: int
    can_capture = True  # whether a pass may go in a CUDA graph
    stages = 1  # so many passes can be under way at once
    reads_embedding = False  # whether its layers need `begin_pass`
    adapted_embedding: AdaptedEmbedding | None = None

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, max_len: int, quantize: str = "none") -> None:
        self.checkpoint, self.kernels, self.architecture = checkpoint, kernels, checkpoint.architecture
        progress.info("loading the weights of %s", checkpoint.name)
        self.load(loader := WeightLoader(checkpoint, kernels, max_len, quantize))
        checkpoint.check_all_used()
        self.lora_hooks, self.lora_mapping, self.loras = loader.lora_hooks, LoraMapping(), dict[str, LoraInfo]()
        for outcome, count in loader.outcomes.items():
            progress.info("%d quantised layers: %s", count, outcome)

    def load(self, loader: WeightLoader) -> None:
        checkpoint, kernels, architecture = self.checkpoint, self.kernels, self.architecture
        # The largest tensors come first, while there is the most room to read them.
        self.output_layer = kernels.linear(
            output_weight := checkpoint.token_table(output=True),
            norm=loader.norm(architecture.norm),
            quantize=loader.scheme(output_weight, sensitive=True),
            fp32_output=True,
        )
        self.embedding = loader.on_device(checkpoint.token_table())
        del output_weight  # held until here, so that a tied embedding is not read again
        scale = architecture.embedding_scale
        self.embedding_scale = (
            None if scale == 1 else torch.full([architecture.hidden_size], scale, device=kernels.device)
        )
        self.layers = [(mixer.load(loader), mlp.load(loader)) for mixer, mlp in architecture.blocks]

    def add_loras(self, adapters: Sequence[LoraAdapter]) -> None:
        """Once, before `allocate`. A row then takes the adapter that `lora_ids` gives it."""
        loras = LoraSet(adapters, self.checkpoint.name)
        for hook in self.lora_hooks:
            hook(loras)
        if not self.architecture.first_layer:
            self.adapt_tables(loras)
        loras.check_all_used()
        self.lora_mapping, self.loras = loras.mapping, {own.module.name: own.info for own in adapters}

    def adapt_tables(self, loras: LoraSet) -> None:
        shape = self.architecture
        output = Projection.whole(shape.lm_head, shape.vocab_size, shape.hidden_size)
        self.output_layer.add_loras(loras.mapping, loras.of(output))
        self.adapted_embedding = loras.embedding(self.kernels, shape.embedding, *output.shape, shape.embedding_scale)

    def use_loras(self, lora_ids: LoraIds) -> None:
        if isinstance(lora_ids, list):
            lora_ids = upload(lora_ids, self.kernels.device) if any(lora_ids) else None
        self.lora_mapping.ids = lora_ids

    @property
    def cache(self) -> KVCache:
        """The only cache, for a model whose layers all have keys of one shape."""
        [cache] = self.caches
        return cache

    def output_rows(self) -> Table:
        """For a draft that borrows some."""
        table = self.checkpoint.token_table(output=True)
        return table if self.kernels.gathers_blocks else widened(table)

    def page_bytes(self, kv_dtype: str) -> int:
        shapes = self.architecture.kv_layers.items()
        return sum(len(layers) * self.kernels.page_bytes(*shape, kv_dtype) for shape, layers in shapes)

    @property
    def state_bytes(self) -> int:
        """What the recurrent layers keep for one sequence."""
        return sum(4 * math.prod(mix.spec.state_shape) for mix, _ in self.layers if isinstance(mix, GatedDeltaLayer))

    def fit_pool(self, pages: int, kv_dtype: str, state_slots: int) -> tuple[int, int]:
        """As many of those pages and slots as the model's other processes have room for."""
        return pages, state_slots

    def allocate(self, pages: int, kv_dtype: str = "auto", state_slots: int = 1) -> None:
        self.allocate_caches(pages, kv_dtype, state_slots)
        self.stack = self.kernels.fuse([self.block(index) for index in range(len(self.layers))])

    def allocate_caches(self, pages: int, kv_dtype: str, state_slots: int) -> None:
        shapes = self.architecture.kv_layers.items()
        self.caches = [self.kernels.kv_cache(len(layers), pages, *shape, kv_dtype) for shape, layers in shapes]
        self.state_slots, self.recurrences = state_slots, []

    def block(self, index: int) -> Block:
        return Block(*(self.bind(layer, index) for layer in self.layers[index]))

    def bind(self, layer: Layer, index: int) -> Sublayer:
        return layer.bind(self, index)

    def attention(self, layer: int, spec: AttentionSpec) -> Attention:
        kinds = zip(self.caches, self.architecture.kv_layers.values(), strict=True)
        return next(cache.attention(layers.index(layer), spec) for cache, layers in kinds if layer in layers)

    def gated_delta(self, spec: GatedDeltaSpec) -> Recurrence:
        self.recurrences.append(self.kernels.gated_delta(spec, self.state_slots))
        return self.recurrences[-1]

    def __call__(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int] = (), lora_ids: LoraIds = None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The last hidden state, for `lm_head`, and the inputs of `aux_layers`. Each is [rows, hidden].

        The layer after the last counts too: its input is the last hidden state.
        """
        self.use_loras(lora_ids)
        x, last = self.embed(tokens), len(self.layers)
        states = self.stack(x, x, batch, [layer for layer in aux_layers if layer < last])
        return x, (states | {last: x}) if last in aux_layers else states

    def start(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int] = (), lora_ids: LoraIds = None
    ) -> Callable[[], PassResult]:
        """A pass, whose result the caller collects later. Passes are collected in the order in which they started."""
        return lambda: PassResult(*self(tokens, batch, aux_layers, lora_ids))

    def begin_pass(self, tokens: Tokens, embedded: Tensor) -> None:
        """For a family whose layers read the tokens too."""

    def embed(self, tokens: Tokens) -> Tensor:
        x = self.kernels.gather(Pick(self.embedding, tokens), scale=self.embedding_scale)
        x = self.adapted_embedding(tokens, x) if self.adapted_embedding else x
        self.begin_pass(tokens, x)
        return x

    def lm_head(self, hidden: Tensor, lora_ids: LoraIds = None) -> Tensor:
        self.use_loras(lora_ids)
        logits, cap = self.output_layer(hidden), self.architecture.logit_soft_cap
        return self.kernels.soft_cap(logits, cap) if cap else logits

    def move_keys(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for cache in self.caches:
            cache.move(sources, targets)

    def commit_states(self, batch: Batch, paths: Tensor) -> None:
        for recurrence in self.recurrences:
            recurrence.commit(batch, paths)

    def copy_state(self, source: int, target: int) -> None:
        for recurrence in self.recurrences:
            recurrence.states[target] = recurrence.states[source]
