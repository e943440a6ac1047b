"""Turning named weights into a back end's operations."""

from typing import Protocol

import torch
from torch import Tensor

from draftwood.spec.models.layers.weights import Projection, RMSNorm
from draftwood.spec.models.rope import Rope
from draftwood.verify_kernels.interface import Kernels, Linear, Norm


class Tensors(Protocol):
    def tensor(self, name: str, *shape: int) -> Tensor: ...


class WeightLoader:
    """It holds one linear layer's stored weights at a time."""

    def __init__(self, tensors: Tensors, kernels: Kernels, max_len: int, quantize: str) -> None:
        self.tensors, self.kernels, self.max_len, self.quantize = tensors, kernels, max_len, quantize
        # Errors in attention's inputs and in the logits do the most harm, so those weights keep 8 bits.
        self.sensitive_quantize = "int8" if quantize == "int4" else quantize
        self.rope_tables: dict[Rope, Tensor] = {}

    def rope(self, rope: Rope) -> Tensor:
        if rope not in self.rope_tables:
            self.rope_tables[rope] = rope.table(self.max_len, self.kernels.device)
        return self.rope_tables[rope]

    def norm(self, norm: RMSNorm) -> Norm:
        weight = self.tensors.tensor(f"{norm.module}.weight", norm.width)
        return Norm(weight.to(self.kernels.device, torch.float32, copy=True), norm.eps)

    def linear(
        self, *parts: Projection, norm: RMSNorm | None = None, gated: bool = False, sensitive: bool = False
    ) -> Linear:
        """The parts, stacked by their outputs."""
        return self.kernels.linear(
            torch.cat([self.weight(part) for part in parts]),
            torch.cat([self.bias(part) for part in parts]) if parts[0].bias else None,
            norm=self.norm(norm) if norm else None,
            gated=gated,
            quantize=self.sensitive_quantize if sensitive else self.quantize,
        )

    def weight(self, part: Projection) -> Tensor:
        stored = self.tensors.tensor(f"{part.module}.weight", *part.shape)
        return stored[part.rows.start : part.rows.stop, part.columns.start : part.columns.stop]

    def bias(self, part: Projection) -> Tensor:
        return self.tensors.tensor(f"{part.module}.bias", part.shape[0])[part.rows.start : part.rows.stop]
