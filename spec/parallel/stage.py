"""One pipeline stage's part of a model: a range of its layers, with their keys and states."""

import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers.loader import caching_weights
from draftwood.spec.models.layers.lora import LoraAdapter
from draftwood.spec.models.model import LoraIds, Tokens, load_model
from draftwood.spec.parallel.shard import Shard
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.interface import Kernels

SAMPLED_TENSORS = 41


def possible_cuts(architecture: Architecture) -> list[int]:
    """The layers at which a stage may start. Layers that share keys stay together, and the first has every kind."""
    if not architecture.blocks:
        return []
    attentions, layers = architecture.attentions, architecture.layers
    recurrent = [layer for layer in range(layers) if layer not in attentions]
    shared = [range(own.kv_from + 1, layer + 1) for layer, own in attentions.items() if own.kv_from is not None]
    first = max([min(attentions), *recurrent[:1]]) + 1
    return [cut for cut in range(first, layers) if not any(cut in span for span in shared)]


def stage_layers(architecture: Architecture, stages: int, name: str) -> list[range]:
    """About equal weights for each. The first also has the output layer, and a draft of about one layer."""
    if stages > len(cuts := possible_cuts(architecture)) + 1:
        why = f"can be cut into at most {len(cuts) + 1} stages" if architecture.blocks else "runs on the general path"
        raise UserError(f"pipeline_parallel_size is {stages}, but {name} {why}")
    weights = [sum(part.weights_read(float("inf")) for part in block) for block in architecture.blocks]
    extra = architecture.vocab_size * architecture.hidden_size + architecture.weights_read(1) / architecture.layers
    before, starts = list(accumulate(weights, initial=extra)), [0]
    for left in range(stages - 1, 0, -1):
        done = before[starts[-1]] if starts[-1] else 0
        aim = done + (before[-1] - done) / (left + 1)
        choices = [cut for cut in cuts[: len(cuts) - left + 1] if cut > starts[-1]]
        starts.append(min((abs(before[cut] - aim), cut) for cut in choices)[1])
    return [range(*pair) for pair in pairwise([*starts, architecture.layers])]


def names_elsewhere(architecture: Architecture, layers: range) -> str:
    """A pattern of the tensors that a stage leaves to the others. Only the first has the tables."""
    others = "|".join(str(layer) for layer in range(architecture.layers) if layer not in layers)
    tables = [re.escape(module) for module in (architecture.embedding, architecture.lm_head) if layers.start]
    return rf"^({'|'.join([rf'model[.]layers[.]({others})', *tables])})[.].*"


def sampled_digest(checkpoint: Checkpoint) -> str:
    """Of the model's settings and a little of some tensors, to tell whether two machines hold the same model."""
    names, digest = sorted(checkpoint.files), hashlib.sha256(repr(checkpoint.architecture.blocks).encode())
    for name in names[:: -(-len(names) // SAMPLED_TENSORS) or 1]:
        if (tensor := checkpoint.stored(name)) is not None:
            digest.update(tensor.flatten()[:256].view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def drafted_rows(sequences: Sequence[Rows]) -> int:
    """The rows up to the last one that is not certain to be kept."""
    ends = accumulate(len(rows.branches) for rows in sequences)
    return max((end for end, rows in zip(ends, sequences, strict=True) if rows.branches[-1] != 1), default=0)


@dataclass
class Activations:
    """What a step carries from stage to stage."""

    residual: Tensor  # float32 [rows, hidden]
    aux_states: dict[int, Tensor]
    busy_s: float = 0.0  # that the stages after the first have worked on it


class Stage:
    """Several steps may lie between a pass and its commit, so each pass has a `slot` for what that needs."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, rank: int, stages: int, max_len: int, quantize: str):
        whole = checkpoint.architecture
        self.layers = stage_layers(whole, stages, checkpoint.name)[rank]
        self.elsewhere = names_elsewhere(whole, self.layers)
        architecture = replace(whole.stage(self.layers), unused=(*whole.unused, self.elsewhere))
        with caching_weights(kernels):
            self.model = load_model(Shard.of(checkpoint, rank, stages, architecture), kernels, max_len, quantize)
        self.passes: dict[int, tuple[Batch, list[Tensor]]] = {}

    def add_loras(self, adapters: Sequence[LoraAdapter]) -> None:
        def own(adapter: LoraAdapter) -> LoraAdapter:
            names = (name for name in adapter.weights if not re.fullmatch(self.elsewhere, name))
            return adapter._replace(weights={name: adapter.weights[name] for name in names})

        self.model.add_loras(list(map(own, adapters)))

    def run(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int], ids: LoraIds, carried: Activations
    ) -> None:
        """Its layers add to the residual in place, and their inputs join the auxiliary states."""
        model, first, x = self.model, self.layers.start, carried.residual
        model.use_loras(ids)
        if first and model.reads_embedding:
            model.begin_pass(tokens, carried.aux_states[0])
        states = model.stack(x, x, batch, [layer - first for layer in aux_layers if layer in self.layers])
        carried.aux_states |= {layer + first: state for layer, state in states.items()}

    def set_aside(self, slot: int, batch: Batch, rows: int) -> None:
        """Recurrent layers keep the drafted rows of their last pass only."""
        self.passes[slot] = batch, [recurrence.drafted[:rows].clone() for recurrence in self.model.recurrences]

    def restore(self, slot: int) -> Batch:
        batch, saved = self.passes[slot]
        for recurrence, rows in zip(self.model.recurrences, saved, strict=True):
            recurrence.drafted[: len(rows)] = rows
        return batch
