"""What a back end provides. `reference.py` defines the results; the other back ends are tested against it.

The residual stream and logits are float32. Between two kernels, activations have the back end's own type.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from draftwood.verify_kernels.batch import Batch

NO_WINDOW = 1 << 30  # longer than any context


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor  # [width], float32, on the device
    eps: float


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Tensor | None  # [positions, head_dim], float32, on the device: the cosines, then the sines
    window: int | None = None  # trunk keys at or below `position - window` are hidden; a tree is shallower than this
    first_key: int = 0  # keys below this were never written
    q_norm: Norm | None = None  # over each head, before RoPE
    k_norm: Norm | None = None
    late_window: int | None = None  # in place of `window`, for a row whose trunk is longer than that

    @property
    def windows(self) -> tuple[int, int]:
        """`window` and `late_window`, as numbers that fit a kernel's integers."""
        window = min(self.window or NO_WINDOW, NO_WINDOW)
        return window, min(self.late_window or window, window)


class SamplingMetadata(NamedTuple):
    """How to pick a token. The filters apply in this order, and keep every token that ties with a kept one."""

    temperature: float  # 0 takes the first of the best
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    seed: int  # 0 to 2**64 - 1


class Ranking(NamedTuple):
    """The best tokens of each row, best first, and the lower id first in a tie."""

    tokens: list[list[int]]
    logits: list[list[float]]
    log_totals: list[float]  # logsumexp of each row: a logit less this is a logprob


class Pick(NamedTuple):
    """Some rows of a table."""

    table: Tensor  # [rows, width], of any floating type
    rows: Tensor | list[int] | None = None  # None takes them all
    norm: Norm | None = None


class Linear(Protocol):
    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs]. With `add_to`, adds the result to it in place and returns it."""

    def replace_rows(self, rows: Sequence[int], weight: Tensor) -> None:
        """Overwrite, in place, the weights of some outputs of an ungated layer. `weight` is [len(rows), inputs]."""


class Attention(Protocol):
    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        """[rows, (heads + 2 kv_heads) * head_dim] -> [rows, heads * head_dim]. Stores keys and values, then attends."""

    def store(self, kv: Tensor, batch: Batch) -> None:
        """Only store keys and values, from [rows, 2 kv_heads * head_dim]."""


@dataclass
class Sublayer:
    """A chain of operations that ends by adding to the residual stream. The norm before it is inside `project`."""

    project: Linear
    mix: Attention | None  # lets rows see each other. A feed-forward part has none
    out: Linear

    @property
    def ops(self) -> list[Linear | Attention]:
        return [op for op in (self.project, self.mix, self.out) if op is not None]

    def inner(self, x: Tensor, batch: Batch) -> Tensor:
        """What `out` reads."""
        return self.project(x) if self.mix is None else self.mix(self.project(x), batch)


@dataclass
class Block:
    """A decoder layer."""

    mixer: Sublayer
    feed_forward: Sublayer

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        """Adds to `residual` in place. The mixer reads `x`."""
        self.mixer.out(self.mixer.inner(x, batch), residual)
        self.feed_forward.out(self.feed_forward.inner(residual, batch), residual)


@dataclass
class Stack:
    """Blocks that run one after another."""

    blocks: Sequence[Block]

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, aux_layers: Collection[int] = ()
    ) -> dict[int, Tensor]:
        """Returns copies of the residual as each of `aux_layers` found it.

        The first block reads `x`, which in a target model is the same tensor as `residual`.
        """
        states = {}
        for index, block in enumerate(self.blocks):
            if index in aux_layers:
                states[index] = residual.clone()
            block(residual if index else x, residual, batch)
        return states


class KVCache(Protocol):
    """Pages of keys and values for several layers. Slots that were never written may hold anything."""

    data: Tensor  # [layers, pages, ...]; the layout within a page is the back end's own

    def attention(self, layer: int, spec: AttentionSpec) -> Attention: ...

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy slots in every layer, as if one after another in the order given."""


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype  # of weights that are not quantised

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        quantize: str = "none",
        fp32_output: bool = False,
    ) -> Linear:
        """Prepare `norm(x) @ weight.T + bias` from a weight of [outputs, inputs], on any device.

        A gated weight is a gate stacked on an up projection, and gives `silu(gate) * up`.
        The result has the back end's own type, unless `fp32_output` is set.
        """

    def fuse(self, blocks: Sequence[Block]) -> Stack:
        """The same blocks, in fewer calls where that is quicker."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def gather(self, *picks: Pick, scale: Tensor | None = None) -> Tensor:
        """The picks side by side, in a new tensor, times a float32 `scale` for each column.

        It is float32, unless every pick has a norm and so the back end's own type.
        """

    def kv_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int, kv_dtype: str = "auto") -> KVCache: ...

    def page_bytes(self, kv_heads: int, head_dim: int, kv_dtype: str = "auto") -> int:
        """The size of one page of one layer."""

    def sample(self, logits: Tensor, how: SamplingMetadata, position: int) -> int:
        """The token for `position`, from logits of [vocabulary]: the best after adding `noise.gumbel`."""

    def rank(self, logits: Tensor, count: int) -> Ranking:
        """The `count` best of [rows, vocabulary]."""

    def synchronize(self) -> None:
        """Wait for the device to finish its work."""
