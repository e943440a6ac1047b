"""Cutting adapters' weights to fit a model's layers, which join, reorder and slice the stored ones."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.spec.config import LoraModule
from draftwood.spec.errors import UserError
from draftwood.spec.models.layers.weights import Projection
from draftwood.spec.outputs import LoraInfo
from draftwood.verify_kernels.interface import Kernels, Linear, LoraMapping, Loras, LoraWeights, Pick


class LoraAdapter(NamedTuple):
    """An adapter that runs beside its base, unmerged."""

    module: LoraModule
    trained_on: str  # the base that its config names
    weights: dict[str, tuple[Tensor, Tensor, float]]  # A, B and their scale, by our name for the base's weight
    info: LoraInfo


class AdaptedEmbedding(NamedTuple):
    """A lookup of every adapter's A, then a layer of zeros whose updates each pick their own part of that."""

    kernels: Kernels
    table: Tensor  # [vocabulary, the adapters' ranks]
    expand: Linear

    def __call__(self, tokens: Tensor | list[int], add_to: Tensor) -> Tensor:
        return self.expand(self.kernels.gather(Pick(self.table, tokens)), add_to)


class LoraSet:
    """A model's adapters while it loads them. Their ids follow their order, from 1."""

    def __init__(self, adapters: Sequence[LoraAdapter], base: str) -> None:
        self.adapters, self.base, self.mapping = adapters, base, LoraMapping(len(adapters))
        self.asked: set[str] = set()

    def of(self, *parts: Projection, gain: Tensor | float = 1.0, more_inputs: int = 0) -> Loras:
        """For the layer that stacks these parts by their outputs. `gain` was folded into its inputs' weights."""
        self.asked.update(part.weight for part in parts)
        loras = {}
        for index, adapter in enumerate(self.adapters, 1):
            own, first, before = list[LoraWeights](), 0, None
            for part in parts:
                if part.weight in adapter.weights:
                    a, b = self.cut(adapter, part)
                    if part.weight == before:  # parts of one stored layer share its A
                        own[-1] = own[-1]._replace(b=torch.cat([own[-1].b, b]))
                    else:
                        own.append(LoraWeights(F.pad(a * gain, (0, more_inputs)), b, first))
                first, before = first + len(part.rows), part.weight
            if own:
                loras[index] = own
        return loras

    def embedding(
        self, kernels: Kernels, module: str, vocab_size: int, width: int, scale: float = 1.0
    ) -> AdaptedEmbedding | None:
        if not (loras := self.of(Projection.whole(module, width, vocab_size), gain=scale)):
            return None
        ranks = [len(own.a) for [own] in loras.values()]
        picks = zip(loras.items(), torch.eye(sum(ranks)).split(ranks), strict=True)
        expand = kernels.linear(torch.zeros(width, sum(ranks)))
        expand.add_loras(self.mapping, {index: [own._replace(a=pick)] for (index, [own]), pick in picks})
        table = torch.cat([own.a.T for [own] in loras.values()], 1)
        return AdaptedEmbedding(kernels, table.to(kernels.device, kernels.dtype).contiguous(), expand)

    def cut(self, adapter: LoraAdapter, part: Projection) -> tuple[Tensor, Tensor]:
        a, b, scale = adapter.weights[part.weight]
        if part.expert is not None and part.expert < len(a):
            a, b = a[part.expert], b[part.expert]
        if (shape := (*b.shape[:-1], a.shape[-1])) != part.shape:
            raise UserError(
                f"the adapter {adapter.module.name}, of {adapter.trained_on}, does not fit {self.base}: "
                f"its update to {part.weight} is {list(shape)}, but that weight is {list(part.shape)}"
            )
        return a[:, part.columns.start : part.columns.stop].float(), b[list(part.rows)].float() * scale

    def check_all_used(self) -> None:
        for adapter in self.adapters:
            if strays := adapter.weights.keys() - self.asked:
                raise adapter.module.cannot_share(f"its update to {min(strays)} runs only when it is merged")
