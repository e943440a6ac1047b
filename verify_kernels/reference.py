"""The slow, plain float32 back end that defines what the others must compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.verify_kernels.batch import MAX_TREE_ROWS, PAGE_TOKENS, Batch
from draftwood.verify_kernels.errors import UnsupportedError
from draftwood.verify_kernels.interface import AttentionSpec, Block, Norm, Pick, Ranking, SamplingMetadata, Stack
from draftwood.verify_kernels.noise import gumbel


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    return x.float() if norm is None else F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)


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
    gated: bool

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        y = F.linear(rms_norm(x, self.norm), self.weight, self.bias)
        if self.gated:
            gate, up = y.chunk(2, -1)
            y = F.silu(gate) * up
        return y if add_to is None else add_to.add_(y)

    def replace_rows(self, rows: Sequence[int], weight: Tensor) -> None:
        self.weight[list(rows)] = weight.to(self.weight)


@dataclass
class ReferenceAttention:
    slots: Tensor  # [slots, 2, kv_heads, head_dim]
    spec: AttentionSpec

    def store(self, kv: Tensor, batch: Batch) -> None:
        k, v = kv.float().unflatten(1, (2, self.spec.kv_heads, -1)).unbind(1)
        k = rotate(rms_norm(k, self.spec.k_norm), self.spec.rope, batch.positions)
        self.slots[batch.slots] = torch.stack([k, v], 1)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        spec, width = self.spec, self.spec.heads * self.spec.head_dim
        self.store(qkv[:, width:], batch)
        q = qkv[:, :width].unflatten(1, (spec.heads, -1))
        q = rotate(rms_norm(q, spec.q_norm), spec.rope, batch.positions)
        out = torch.zeros_like(q)
        for pages, (start, end) in zip(batch.pages, pairwise(batch.row_starts.tolist()), strict=True):
            seen = visible(batch, slice(start, end), spec)
            keys = seen.any(0).nonzero()[:, 0]
            k, v = self.slots[pages[keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS].permute(1, 2, 0, 3)
            heads = F.scaled_dot_product_attention(q[start:end].transpose(0, 1), k, v, seen[:, keys], enable_gqa=True)
            out[start:end] = heads.transpose(0, 1)
        return out.flatten(1)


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
    name = "reference"
    dtype = torch.float32

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        quantize: str = "none",
        fp32_output: bool = False,
    ) -> ReferenceLinear:
        if quantize != "none":
            raise UnsupportedError(f"the reference back end has no {quantize} weights")
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return ReferenceLinear(weight.to(self.device, self.dtype, copy=True), bias, norm, gated)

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

    def sample(self, logits: Tensor, how: SamplingMetadata, position: int) -> int:
        if how.temperature == 0:
            return int(logits.argmax())
        noise = torch.from_numpy(gumbel(how.seed, position, range(len(logits))))
        return int((filtered(logits.cpu(), how) + noise).argmax())

    def rank(self, logits: Tensor, count: int) -> Ranking:
        values, tokens = logits.sort(dim=-1, descending=True, stable=True)
        return Ranking(tokens[:, :count].tolist(), values[:, :count].tolist(), logits.logsumexp(-1).tolist())

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
