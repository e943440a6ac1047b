"""Turning named weights into a back end's operations."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from draftwood.spec.models.layers.lora import LoraSet
from draftwood.spec.models.layers.weights import Projection, RMSNorm
from draftwood.spec.models.rope import Rope
from draftwood.spec.utils.cache import DiskCache
from draftwood.verify_kernels.codes import Blocks, Codes, Stored, Table, Weight, joined, parts_of
from draftwood.verify_kernels.interface import SILU, Activation, Kernels, Linear, Norm, RowOp

# Each scheme, and the most bits a weight that it takes from a GGUF file. It has about one more, so that rounding a
# second time adds little to the file's own error.
WIDEST_BLOCKS = {"int4": 3.5, "int5": 4.6, "int6": 6, "int8": math.inf}


class Tensors(Protocol):
    @property
    def has_blocks(self) -> bool: ...

    def has(self, name: str) -> bool: ...

    def stored(self, name: str) -> Tensor | None: ...

    def tensor(self, name: str, *shape: int, expert: int | None = None) -> Tensor: ...

    def table(self, name: str, *shape: int) -> Table: ...

    def weight(self, name: str, *shape: int, expert: int | None = None, transposed: bool = False) -> Stored: ...


@contextmanager
def caching_weights(kernels: Kernels) -> Iterator[None]:
    """Around the load of a target. Drafts stay out: one that was learned from traffic is erased with its own folder."""
    kernels.weight_cache = DiskCache()
    try:
        yield
    finally:
        kernels.weight_cache = None


def as_index(rows: Sequence[int]) -> slice | list[int]:
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)


class WeightLoader:
    """It holds one linear layer's stored weights at a time."""

    def __init__(self, tensors: Tensors, kernels: Kernels, max_len: int, quantize: str) -> None:
        self.tensors, self.kernels, self.max_len, self.quantize = tensors, kernels, max_len, quantize
        # Errors in attention's inputs and in the logits do the most harm, so those weights keep 8 bits.
        self.sensitive_quantize = "int8" if quantize == "int4" else quantize
        self.rope_tables: dict[Rope, Tensor] = {}
        self.outcomes: Counter[str] = Counter()  # for weights that were stored quantised
        self.lora_hooks: list[Callable[[LoraSet], None]] = []  # each gives an operation its adapters

    def rope(self, rope: Rope) -> Tensor:
        if rope not in self.rope_tables:
            self.rope_tables[rope] = rope.table(self.max_len, self.kernels.device)
        return self.rope_tables[rope]

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.tensors.tensor(name, *shape).to(self.kernels.device, torch.float32)

    def norm(self, norm: RMSNorm, order: Sequence[int] | None = None) -> Norm:
        weight = (
            self.floats(norm.weight, norm.width) if norm.weight else torch.ones(norm.width, device=self.kernels.device)
        )
        return Norm(((weight + norm.offset) * norm.scale)[as_index(order or range(norm.width))], norm.eps)

    def norm_op(self, norm: RMSNorm | None) -> RowOp | None:
        return self.kernels.norm(self.norm(norm)) if norm else None

    def linear(
        self,
        *parts: Projection,
        norm: RMSNorm | None = None,
        activation: Activation | None = None,
        sensitive: bool = False,
        fp32_output: bool = False,
    ) -> Linear:
        """The parts, stacked by their outputs. With an activation, they are a gate and an up projection."""
        linear = self.kernels.linear(
            weight := self.weight(*parts),
            self.bias(*parts),
            norm=self.norm(norm) if norm else None,
            gated=activation is not None,
            activation=activation or SILU,
            quantize=self.scheme(weight, sensitive),
            fp32_output=fp32_output,
        )
        return self.adaptable(linear, *parts)

    def adaptable(self, linear: Linear, *parts: Projection, gain: Tensor | float = 1.0, more_inputs: int = 0) -> Linear:
        """The same layer, which adapters of these parts will change. The options are those of `LoraSet.of`."""

        def add_loras(loras: LoraSet) -> None:
            linear.add_loras(loras.mapping, loras.of(*parts, gain=gain, more_inputs=more_inputs))

        self.lora_hooks.append(add_loras)
        return linear

    def scheme(self, weight: Weight, sensitive: bool = False, beside: Sequence[Weight] = ()) -> str:
        """Unless asked otherwise, a quantised weight keeps its values if a kernel can, or float32 holds them.

        The weights `beside` it get the same scheme, so that must keep them too.
        """
        scheme = self.sensitive_quantize if sensitive else self.quantize
        if self.tensors.has_blocks and not isinstance(weight, Codes):
            return self.scheme_for_blocks(scheme, [part for own in (weight, *beside[:1]) for part in parts_of(own)])
        if not isinstance(weight, Codes):
            return scheme
        own = self.kernels.scheme_that_keeps(weight)
        alike = all(isinstance(other, Codes) and self.kernels.scheme_that_keeps(other) == own for other in beside)
        if own and alike and self.quantize in ("none", own):
            scheme, outcome = own, "kept as they are"
        elif self.quantize == "none" and self.kernels.dtype == torch.float32:
            outcome = "widened to float32, with the same values"
        else:
            scheme = "int8" if scheme == "none" else scheme
            outcome = f"converted to {scheme}, one at a time"
        self.outcomes[f"{weight.kind} weights {outcome}"] += 1
        return scheme

    def scheme_for_blocks(self, scheme: str, parts: Sequence[Stored]) -> str:
        """A part that is in floats, as where an adapter has changed it, counts as 8 bits."""
        if self.quantize == "none" and self.kernels.dtype != torch.float32:
            sizes = [(part.shape.numel(), part.bits if isinstance(part, Blocks) else 8) for part in parts]
            bits = sum(count * own for count, own in sizes) / sum(count for count, _ in sizes)
            scheme = next((own for own in self.kernels.integer_schemes if bits <= WIDEST_BLOCKS[own]), "none")
        self.outcomes[f"GGUF weights {'widened' if scheme == 'none' else f'converted to {scheme}'}"] += 1
        return scheme

    def on_device(self, table: Table) -> Table:
        if isinstance(table, Tensor):
            return table.to(self.kernels.device)
        if self.kernels.gathers_blocks:
            return table
        parts = (table[at : at + 4096].widened() for at in range(0, len(table), 4096))
        return torch.cat([part.to(self.kernels.device, self.kernels.dtype) for part in parts])

    def weight(self, *parts: Projection) -> Weight:
        return joined(
            [self.stored(part)[as_index(part.rows), part.columns.start : part.columns.stop] for part in parts]
        )

    def stored(self, part: Projection) -> Stored:
        return self.tensors.weight(part.weight, *part.shape, expert=part.expert, transposed=part.transposed)

    def bias(self, *parts: Projection) -> Tensor | None:
        biases = [self.tensors.tensor(p.bias, p.shape[0], expert=p.expert)[as_index(p.rows)] for p in parts if p.bias]
        return torch.cat(biases) if biases else None
