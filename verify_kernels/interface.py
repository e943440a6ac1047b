"""What a back end provides. `reference.py` defines the results; the other back ends are tested against it.

The residual stream and logits are float32. Between two kernels, activations have the back end's own type.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.codes import Codes, Weight
from draftwood.verify_kernels.graph_kernels import GraphKernels

NO_WINDOW = 1 << 30  # longer than any context


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor  # [width], float32, on the device
    eps: float


class Activation(NamedTuple):
    """A gated unit: `g * sigmoid(slope * g + cubic * g**3) * (up + up_offset)`, after both are clamped to the limit.

    The gate is clamped only from above. The defaults give SwiGLU.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


SILU = Activation()
GELU_TANH = Activation(slope=(8 / math.pi) ** 0.5, cubic=(8 / math.pi) ** 0.5 * 0.044715)


@dataclass(frozen=True)
class ExpertsSpec:
    """The router scores the routed experts. If there are shared ones, its last output is the logit of their weight."""

    routed: int
    top_k: int
    renormalize: bool  # the softmax is over the chosen experts, not over all
    shared: int = 0  # these follow the routed ones, and every row goes through them
    activation: Activation = SILU


class ExpertWeights(NamedTuple):
    gate_up: Weight  # [2 * inner, hidden]
    down: Weight  # [hidden, inner]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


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
    sinks: Tensor | None = None  # [heads], float32: the score of one more key, which has no value
    v_norm: Norm | None = None
    shares_kv: bool = False  # the input has no keys or values: another layer has stored them
    query_scales: Tensor | None = None  # [positions], float32
    output_gate: bool = False  # the input ends with a gate for each output, which is multiplied by its sigmoid

    @property
    def windows(self) -> tuple[int, int]:
        """`window` and `late_window`, as numbers that fit a kernel's integers."""
        window = min(self.window or NO_WINDOW, NO_WINDOW)
        return window, min(self.late_window or window, window)

    def keys_and_values(self, qkv: Tensor) -> Tensor:
        start = self.heads * self.head_dim
        return qkv[:, start : start + 2 * self.kv_heads * self.head_dim].contiguous()


@dataclass(frozen=True)
class GatedDeltaSpec:
    """A row's inputs are q, k and v, which go through the convolution, then the output's gate, beta and dt.

    Each head has a state S of [key_dim, value_dim]. With q and k at unit length, a row does
    `S *= exp(-decay_rate * softplus(dt + dt_bias))` and `S += outer(k, sigmoid(beta) * (v - k @ S))`,
    and gives `norm(q @ S / sqrt(key_dim)) * silu(gate)`. The tensors are float32, on the device.
    """

    key_heads: int  # neighbouring heads share a query and a key
    heads: int
    key_dim: int
    value_dim: int
    conv: Tensor  # [taps, channels], the tap for the oldest input first. A SiLU follows it
    decay_rates: Tensor  # [heads]
    dt_bias: Tensor  # [heads]
    norm: Norm  # over each head

    @property
    def inputs(self) -> int:
        return self.conv.shape[1] + self.heads * (self.value_dim + 2)

    @property
    def state_shape(self) -> tuple[int, int]:
        """Each head has S, and then the last inputs of its own q, k and v."""
        past = (len(self.conv) - 1) * (2 * self.key_dim + self.value_dim)
        return self.heads, self.key_dim * self.value_dim + past


class SamplingMetadata(NamedTuple):
    """How to pick a token. The filters apply in this order, and keep every token that ties with a kept one."""

    temperature: float  # 0 takes the first of the best
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    seed: int  # 0 to 2**64 - 1


def encode_draws(draws: Sequence[SamplingMetadata]) -> NDArray[np.int64]:
    """For `GraphKernels`: a row for each draw, with its fields in order, as float64 bits but for the seed."""
    # A temperature that float32 would round to 0 must still break ties by noise.
    filters = [(how.temperature and max(how.temperature, 1e-30), min(how.top_k, 2**31), *how[2:4]) for how in draws]
    seeds = np.array([how.seed for how in draws], np.uint64)
    return np.column_stack([np.array(filters, np.float64).view(np.int64), seeds.view(np.int64)])


class LogitsLayout(NamedTuple):
    """Where some rows of logits lie in a batch of trees."""

    rows: Tensor  # [logits], each one's row in the batch
    owners: Tensor  # [batch rows], each row's sequence
    tokens: Tensor  # [batch rows]
    branches: Tensor  # [batch rows]
    row_starts: Tensor  # [sequences]
    positions: Tensor  # [batch rows]


class Ranking(NamedTuple):
    """The best tokens of each row, best first, and the lower id first in a tie."""

    tokens: list[list[int]]
    logits: list[list[float]]
    log_totals: list[float]  # logsumexp of each row: a logit less this is a logprob


class Pick(NamedTuple):
    """Some rows of a table."""

    table: Any  # [rows, width]: a tensor of any floating type, or `Blocks` where `gathers_blocks`
    rows: Tensor | list[int] | None = None  # None takes them all
    norm: Norm | None = None


class LoraWeights(NamedTuple):
    """It adds `b @ a @ x` to a layer's outputs from `first_output` on, after the norm and before the activation."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    first_output: int = 0


Loras = Mapping[int, Sequence[LoraWeights]]  # one layer's, by the id of each adapter that changes it


@dataclass
class LoraMapping:
    """Which adapter each row has, in the pass that is running. A model's adapted layers share one."""

    count: int = 0  # adapters have the ids from 1 to this, and 0 is the base alone
    ids: Tensor | None = None  # [rows], int64, on the device. None if no row has an adapter


class RowOp(Protocol):
    """An operation on each row by itself."""

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs]. With `add_to`, adds the result to it in place and returns it."""


class Linear(RowOp, Protocol):
    def replace_rows(self, rows: Sequence[int], weight: Tensor) -> None:
        """Overwrite, in place, the weights of some outputs of an ungated layer. `weight` is [len(rows), inputs]."""

    def add_loras(self, mapping: LoraMapping, loras: Loras) -> None:
        """Once, before the layer is part of a `Stack`."""


class Experts(RowOp, Protocol):
    def add_loras(self, mapping: LoraMapping, gate_ups: Sequence[Loras], downs: Sequence[Loras]) -> None:
        """As a `Linear`'s, for the two layers of each expert."""


class Mixer(Protocol):
    """An operation that lets rows see each other."""

    def __call__(self, x: Tensor, batch: Batch, /) -> Tensor: ...


class Recurrence(Mixer, Protocol):
    """It keeps a state for each sequence, which starts from nothing at position 0.

    A call advances the state by the rows that are always kept: a prompt's, and a tree's root. A tree comes whole, and
    the trees of a batch are neighbours with at most `MAX_DRAFTED_ROWS` rows between them.
    """

    states: Tensor  # [slots, ...]
    drafted: Tensor  # what `commit` needs of the last call, by row

    def commit(self, batch: Batch, paths: Tensor) -> None:
        """Advance by the drafted rows that the last call kept. `paths` holds a branch for each sequence."""


class Attention(Mixer, Protocol):
    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        """[rows, (heads + 2 kv_heads) * head_dim] -> [rows, heads * head_dim]. Stores keys and values, then attends."""

    def store(self, kv: Tensor, batch: Batch) -> None:
        """Only store keys and values, from [rows, 2 kv_heads * head_dim]."""


@dataclass
class Sublayer:
    """A chain of operations that ends by adding to the residual stream. The norm before it is inside `project`."""

    project: RowOp
    mix: Mixer | None  # a feed-forward part has none
    out: RowOp
    post_norm: RowOp | None = None

    @property
    def ops(self) -> list[RowOp | Mixer]:
        return [op for op in (self.project, self.mix, self.out, self.post_norm) if op is not None]

    def inner(self, x: Tensor, batch: Batch) -> Tensor:
        """What `out` reads."""
        return self.project(x) if self.mix is None else self.mix(self.project(x), batch)

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        if self.post_norm is None:
            self.out(self.inner(x, batch), residual)
        else:
            self.post_norm(self.out(self.inner(x, batch)), residual)


@dataclass
class Block:
    """A decoder layer."""

    mixer: Sublayer
    feed_forward: Sublayer

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        """Adds to `residual` in place. The mixer reads `x`."""
        self.mixer(x, residual, batch)
        self.feed_forward(residual, residual, batch)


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


class WeightCache(Protocol):
    def fill(
        self, kind: str, sources: Callable[[], Iterable[Any]], parts: Sequence[Any], make: Callable[[], object]
    ) -> None:
        """Give `parts` the bytes that `make` once wrote to them from the same `sources`, or else call it."""


class Kernels(Protocol):
    name: str  # for people to read. Code asks what a back end can do, and never which one it has
    backend: str  # what `load_kernels` knows it as
    device: torch.device
    dtype: torch.dtype  # of weights that are not quantised
    quickest_kv_dtype: str  # of those that are as precise as `dtype`, for a quantised model
    gathers_blocks: bool  # whether a table may stay `Blocks`, for `gather` and `replace_rows`
    integer_schemes: Sequence[str]  # the values of `quantize` that give integer weights, narrowest first
    draft_quantize: str  # the quickest for a draft, whose rounding never reaches the output
    graphs: GraphKernels | None
    weight_cache: WeightCache | None  # while it is set, a back end that is slow to pack keeps its layers there

    def linear(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation = SILU,
        quantize: str = "none",
        fp32_output: bool = False,
    ) -> Linear:
        """Prepare `norm(x) @ weight.T + bias` from a weight of [outputs, inputs], on any device.

        A gated weight is a gate stacked on an up projection, which the activation joins.
        The result has the back end's own type, unless `fp32_output` is set.
        """

    def scheme_that_keeps(self, codes: Codes) -> str | None:
        """The `quantize` under which `linear` runs on these very values, if there is one."""

    def norm(self, norm: Norm) -> RowOp:
        """A norm that has no linear layer to be part of."""

    def experts(
        self, spec: ExpertsSpec, router: Linear, weights: Iterable[ExpertWeights], quantize: str = "none"
    ) -> Experts:
        """A mixture of experts, with a float32 result. Of equal scores, the lower expert wins."""

    def gated_delta(self, spec: GatedDeltaSpec, slots: int) -> Recurrence: ...

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)`, in place."""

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

    def penalize(self, logits: Tensor, history: Tensor, slots: Tensor, penalties: Tensor, layout: LogitsLayout) -> None:
        """Apply penalties and then bias, in place. A row's history is its sequence's, plus its path after the root.

        `history` is [slots, 3, vocabulary]: whether a token is in the prompt, its count in the output, and its bias.
        `slots` has each sequence's. `penalties` is [sequences, 3]: repetition, frequency and presence.
        """

    def sample(self, logits: Tensor, how: SamplingMetadata, position: int) -> int:
        """The token for `position`, from logits of [vocabulary]: the best after adding `noise.gumbel`."""

    def rank(self, logits: Tensor, count: int, totals: bool = True) -> Ranking:
        """The `count` best of [rows, vocabulary]. Without `totals` it may skip `log_totals`, to save time."""

    def reader(self, size_bytes: int) -> Callable[[], object]:
        """A loop that only reads that much memory, laid out as weights are. Its time is the floor for a step."""

    def synchronize(self) -> None:
        """Wait for the device to finish its work."""
