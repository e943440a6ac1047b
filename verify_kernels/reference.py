"""The slow, plain float32 back end that defines what the others must compute."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.verify_kernels.batch import MAX_DRAFTED_ROWS, MAX_TREE_ROWS, PAGE_TOKENS, Batch
from draftwood.verify_kernels.codes import Codes, Weight, widened
from draftwood.verify_kernels.errors import UnsupportedError
from draftwood.verify_kernels.graph_kernels import GraphKernels
from draftwood.verify_kernels.interface import (
    SILU,
    Activation,
    AttentionSpec,
    Block,
    ExpertsSpec,
    ExpertWeights,
    GatedDeltaSpec,
    Linear,
    LogitsLayout,
    LoraMapping,
    Loras,
    Norm,
    Pick,
    Ranking,
    SamplingMetadata,
    Stack,
    WeightCache,
)
from draftwood.verify_kernels.noise import gumbel


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    return x.float() if norm is None else F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)


def penalize(logits: Tensor, history: Tensor, slots: Tensor, penalties: Tensor, layout: LogitsLayout) -> None:
    rows, owners, tokens, branches, starts, _ = (column.tolist() for column in layout)
    for own, row in zip(logits, rows, strict=True):
        owner, branch = owners[row], branches[row] % 2**64
        (seen, counts, bias), (repetition, frequency, presence) = history[slots[owner]], penalties[owner].tolist()
        if path := [tokens[starts[owner] + node] for node in range(1, branch.bit_length()) if branch >> node & 1]:
            counts = counts + torch.bincount(torch.tensor(path, device=counts.device), minlength=len(counts))
        at = (seen + counts).nonzero()[:, 0]
        x, count = own[at], counts[at]
        own[at] = torch.where(x > 0, x / repetition, x * repetition) - (count * frequency + presence) * (count > 0)
        own += bias


def activate(y: Tensor, how: Activation) -> Tensor:
    """The first half of each row gates the second."""
    gate, up = y.chunk(2, -1)
    gate, up = gate.clamp(max=how.limit), up.clamp(-how.limit, how.limit)
    return gate * torch.sigmoid(how.slope * gate + how.cubic * gate**3) * (up + how.up_offset)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap)


def gather(picks: Sequence[Pick], scale: Tensor | None, normed: Callable[[Tensor, Norm], Tensor]) -> Tensor:
    parts, device = [], picks[0].table.device
    lists = {id(rows): rows for _, rows, _ in picks if isinstance(rows, list)}  # picks often share one
    uploaded = {key: torch.tensor(rows, dtype=torch.int64, device=device) for key, rows in lists.items()}
    for table, rows, norm in picks:
        index = uploaded[id(rows)] if isinstance(rows, list) else rows
        part = table if index is None else table.index_select(0, index)
        parts.append(part.float() if norm is None else normed(part.float(), norm))
    joined = parts[0] if len(picks) == 1 and picks[0].rows is not None else torch.cat(parts, 1)
    return joined if scale is None else joined * scale


def rotate(x: Tensor, rope: Tensor | None, positions: Tensor) -> Tensor:
    """x is [rows, heads, head_dim]."""
    if rope is None:
        return x
    (a, b), (cos, sin) = x.chunk(2, -1), rope[positions, None].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def visible(batch: Batch, rows: slice, spec: AttentionSpec) -> Tensor:
    """[rows, most_keys]: which of its sequence's keys each row sees."""
    keys = torch.arange(batch.most_keys, device=batch.trunks.device)
    bit = keys - batch.trunks[rows, None]
    on_branch = (batch.branches[rows, None] >> bit.clamp(0, MAX_TREE_ROWS - 1)) & 1 == 1
    on_trunk = (bit < 0) & (keys >= spec.first_key)
    window, late_window = spec.windows
    on_trunk &= keys > batch.positions[rows, None] - torch.where(batch.trunks[rows, None] > window, late_window, window)
    return on_trunk | (on_branch & (bit >= 0) & (bit < MAX_TREE_ROWS))


def attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, sinks: Tensor | None) -> Tensor:
    """Heads come first. `seen` is [rows, keys]."""
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    bias = torch.where(seen, 0, -torch.inf).expand(len(q), -1, -1)
    bias = torch.cat([bias, sinks[:, None, None].expand(-1, len(seen), 1)], 2)
    return F.scaled_dot_product_attention(q, F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1)), bias, enable_gqa=True)


def filtered(logits: Tensor, how: SamplingMetadata) -> Tensor:
    """Logits over the temperature, in float64, with -inf for the tokens that the filters drop."""
    scores = (logits.double() - logits.max()) / how.temperature
    if 0 < how.top_k < len(scores):
        scores[scores < scores.topk(how.top_k).values[-1]] = -torch.inf
    if how.top_p < 1:
        ordered = scores.sort(descending=True).values
        short = int((ordered.softmax(0).cumsum(0) < how.top_p).sum())
        scores[scores < ordered[min(short, len(ordered) - 1)]] = -torch.inf
    scores[scores.exp() < how.min_p] = -torch.inf
    return scores


@dataclass
class ReferenceLinear:
    weight: Tensor
    bias: Tensor | None
    norm: Norm | None
    activation: Activation | None
    mapping: LoraMapping = field(default_factory=LoraMapping)
    loras: Loras = field(default_factory=dict)

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        y = F.linear(x := rms_norm(x, self.norm), self.weight, self.bias)
        if (ids := self.mapping.ids) is not None:
            for index, parts in self.loras.items():
                for a, b, first in parts:
                    y[:, first : first + len(b)] += x @ a.T @ b.T * (ids == index)[:, None]
        y = activate(y, self.activation) if self.activation else y
        return y if add_to is None else add_to.add_(y)

    def replace_rows(self, rows: Sequence[int], weight: Tensor) -> None:
        self.weight[list(rows)] = weight.to(self.weight)

    def add_loras(self, mapping: LoraMapping, loras: Loras) -> None:
        self.mapping = mapping
        self.loras = {
            index: [part._replace(a=part.a.to(self.weight), b=part.b.to(self.weight)) for part in parts]
            for index, parts in loras.items()
        }


@dataclass
class ReferenceNorm:
    norm: Norm

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.norm) if add_to is None else add_to.add_(rms_norm(x, self.norm))


@dataclass
class ReferenceExperts:
    spec: ExpertsSpec
    router: Linear
    layers: list[tuple[ReferenceLinear, ReferenceLinear]]
    mapping: LoraMapping = field(default_factory=LoraMapping)
    own_mapping: LoraMapping = field(default_factory=LoraMapping)  # of one expert's rows

    def add_loras(self, mapping: LoraMapping, gate_ups: Sequence[Loras], downs: Sequence[Loras]) -> None:
        self.mapping = mapping
        for (gate_up, down), *loras in zip(self.layers, gate_ups, downs, strict=True):
            gate_up.add_loras(self.own_mapping, loras[0])
            down.add_loras(self.own_mapping, loras[1])

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        spec, logits = self.spec, self.router(x)
        routed, shared = logits[:, : spec.routed], logits[:, spec.routed :].sigmoid().repeat(1, spec.shared)
        chosen = routed.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
        weights = torch.zeros_like(routed).scatter(1, chosen, routed.softmax(1).gather(1, chosen))
        weights = weights / weights.sum(1, keepdim=True) if spec.renormalize else weights
        y = torch.zeros_like(x) if add_to is None else add_to
        for (gate_up, down), weight in zip(self.layers, torch.cat([weights, shared], 1).T, strict=True):
            rows = weight.nonzero()[:, 0]
            self.own_mapping.ids = None if self.mapping.ids is None else self.mapping.ids[rows]
            y.index_add_(0, rows, weight[rows, None] * down(gate_up(x[rows])))
        return y


@dataclass
class ReferenceAttention:
    slots: Tensor  # [slots, 2, kv_heads, head_dim]
    spec: AttentionSpec

    def store(self, kv: Tensor, batch: Batch) -> None:
        k, v = kv.float().unflatten(1, (2, self.spec.kv_heads, -1)).unbind(1)
        k = rotate(rms_norm(k, self.spec.k_norm), self.spec.rope, batch.positions)
        self.slots[batch.slots] = torch.stack([k, rms_norm(v, self.spec.v_norm)], 1)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        spec, width = self.spec, self.spec.heads * self.spec.head_dim
        qkv, gate = (qkv[:, :-width], qkv[:, -width:].sigmoid()) if spec.output_gate else (qkv, 1)
        if not spec.shares_kv:
            self.store(qkv[:, width:], batch)
        q = qkv[:, :width].unflatten(1, (spec.heads, -1))
        q = rotate(rms_norm(q, spec.q_norm), spec.rope, batch.positions)
        q = q if spec.query_scales is None else q * spec.query_scales[batch.positions, None, None]
        out = torch.zeros_like(q)
        for pages, (start, end) in zip(batch.pages, pairwise(batch.row_starts.tolist()), strict=True):
            seen = visible(batch, slice(start, end), spec)
            keys = seen.any(0).nonzero()[:, 0]
            k, v = self.slots[pages[keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS].permute(1, 2, 0, 3)
            out[start:end] = attend(q[start:end].transpose(0, 1), k, v, seen[:, keys], spec.sinks).transpose(0, 1)
        return out.flatten(1) * gate


@dataclass
class ReferenceGatedDelta:
    spec: GatedDeltaSpec
    states: Tensor
    drafted: Tensor  # a ring of the drafted rows' inputs

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        results: list[Tensor] = []
        for rows in batch.sequences:
            after: dict[int, Tensor] = {}  # by branch
            for trunk, branch in zip(rows.trunks, rows.branches, strict=True):
                kept, parent = self.states[rows.state_slot], branch ^ 1 << branch.bit_length() - 1
                before = after[parent] if parent else kept if trunk else torch.zeros_like(kept)
                after[branch], result = self.advance(before, x[len(results)])
                kept.copy_(after[1])
                if parent:
                    self.drafted[len(results) % len(self.drafted)] = x[len(results)]
                results.append(result)
        return torch.stack(results)

    def commit(self, batch: Batch, paths: Tensor) -> None:
        for rows, start, path in zip(batch.sequences, batch.row_starts.tolist(), paths.tolist(), strict=False):
            for node in range(1, MAX_TREE_ROWS):
                if path >> node & 1:
                    state = self.states[rows.state_slot]
                    state.copy_(self.advance(state, self.drafted[(start + node) % len(self.drafted)])[0])

    def advance(self, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        heads, key_dim, value_dim, keys = spec.heads, spec.key_dim, spec.value_dim, spec.key_heads * spec.key_dim

        def by_head(channels: Tensor) -> Tensor:
            """[n, channels] -> [heads, n, q | k | v]"""
            q, k, v = channels.split([keys, keys, heads * value_dim], 1)
            q, k = (part.unflatten(1, (-1, key_dim)).repeat_interleave(heads // spec.key_heads, 1) for part in (q, k))
            return torch.cat([q, k, v.unflatten(1, (heads, -1))], 2).transpose(0, 1)

        qkv, gate, beta, dt = x.split([spec.conv.shape[1], heads * value_dim, heads, heads])
        cells = state[:, : key_dim * value_dim].view(heads, key_dim, value_dim)
        past = state[:, key_dim * value_dim :].view(heads, -1, 2 * key_dim + value_dim)
        past = torch.cat([past, by_head(qkv[None])], 1)
        q, k, v = F.silu((past * by_head(spec.conv)).sum(1, keepdim=True)).split([key_dim, key_dim, value_dim], 2)
        q, k = (part * (part.square().sum(2, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
        cells = cells * torch.exp(-spec.decay_rates * F.softplus(dt + spec.dt_bias))[:, None, None]
        cells = cells + k.mT * (beta.sigmoid()[:, None, None] * (v - k @ cells))
        result = rms_norm(q @ cells / key_dim**0.5, spec.norm).flatten() * F.silu(gate)
        return torch.cat([cells.flatten(1), past[:, 1:].flatten(1)], 1), result


@dataclass
class ReferenceCache:
    data: Tensor  # [layers, pages, PAGE_TOKENS, 2, kv_heads, head_dim]

    def attention(self, layer: int, spec: AttentionSpec) -> ReferenceAttention:
        return ReferenceAttention(self.data[layer].flatten(0, 1), spec)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        slots = self.data.flatten(1, 2)
        for source, target in zip(sources, targets, strict=True):
            slots[:, target] = slots[:, source]


class ReferenceKernels:
    name = backend = "reference"
    quickest_kv_dtype, draft_quantize = "auto", "none"
    gathers_blocks = False
    integer_schemes: Sequence[str] = ()
    graphs: GraphKernels | None = None
    weight_cache: WeightCache | None = None
    dtype = torch.float32

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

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
    ) -> ReferenceLinear:
        if quantize != "none":
            raise UnsupportedError(f"the reference back end has no {quantize} weights")
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return ReferenceLinear(
            widened(weight).to(self.device, self.dtype, copy=True), bias, norm, activation if gated else None
        )

    def scheme_that_keeps(self, codes: Codes) -> None:
        return None

    def norm(self, norm: Norm) -> ReferenceNorm:
        return ReferenceNorm(norm)

    def experts(
        self, spec: ExpertsSpec, router: Linear, weights: Iterable[ExpertWeights], quantize: str = "none"
    ) -> ReferenceExperts:
        linear = partial(self.linear, activation=spec.activation, quantize=quantize)
        layers = [(linear(w.gate_up, w.gate_up_bias, gated=True), linear(w.down, w.down_bias)) for w in weights]
        return ReferenceExperts(spec, router, layers)

    def gated_delta(self, spec: GatedDeltaSpec, slots: int) -> ReferenceGatedDelta:
        return ReferenceGatedDelta(
            spec, torch.zeros(slots, *spec.state_shape, device=self.device), torch.zeros(MAX_DRAFTED_ROWS, spec.inputs)
        )

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return soft_cap(logits, cap)

    def fuse(self, blocks: Sequence[Block]) -> Stack:
        return Stack(blocks)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm)

    def gather(self, *picks: Pick, scale: Tensor | None = None) -> Tensor:
        return gather(picks, scale, self.rms_norm)

    def kv_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int, kv_dtype: str = "auto") -> ReferenceCache:
        if kv_dtype != "auto":
            raise UnsupportedError(f"the reference back end has no {kv_dtype} KV cache")
        return ReferenceCache(torch.zeros(layers, pages, PAGE_TOKENS, 2, kv_heads, head_dim, device=self.device))

    def page_bytes(self, kv_heads: int, head_dim: int, kv_dtype: str = "auto") -> int:
        return PAGE_TOKENS * 2 * kv_heads * head_dim * self.dtype.itemsize

    def penalize(self, logits: Tensor, history: Tensor, slots: Tensor, penalties: Tensor, layout: LogitsLayout) -> None:
        penalize(logits, history, slots, penalties, layout)

    def sample(self, logits: Tensor, how: SamplingMetadata, position: int) -> int:
        if how.temperature == 0:
            return int(logits.argmax())
        noise = torch.from_numpy(gumbel(how.seed, position, range(len(logits))))
        return int((filtered(logits.cpu(), how) + noise).argmax())

    def rank(self, logits: Tensor, count: int, totals: bool = True) -> Ranking:
        values, tokens = logits.sort(dim=-1, descending=True, stable=True)
        return Ranking(tokens[:, :count].tolist(), values[:, :count].tolist(), logits.logsumexp(-1).tolist())

    def reader(self, size_bytes: int) -> Callable[[], object]:
        return torch.ones(size_bytes // 4, device=self.device).sum

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
