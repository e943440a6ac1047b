"""`Kernels` on Triton."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from draftwood.verify_kernels.batch import MAX_DRAFTED_ROWS, PAGE_TOKENS, upload
from draftwood.verify_kernels.codes import Codes, Weight, widened
from draftwood.verify_kernels.errors import UnsupportedError
from draftwood.verify_kernels.graph_kernels import GraphKernels
from draftwood.verify_kernels.interface import (
    SILU,
    Activation,
    Block,
    ExpertsSpec,
    ExpertWeights,
    GatedDeltaSpec,
    Linear,
    LogitsLayout,
    Norm,
    Pick,
    Ranking,
    SamplingMetadata,
    Stack,
    WeightCache,
    encode_draws,
)
from draftwood.verify_kernels.reference import gather, soft_cap
from draftwood.verify_kernels.triton.autotune import Autotuner
from draftwood.verify_kernels.triton.beam import close_level, open_level
from draftwood.verify_kernels.triton.cache import TritonCache, slot_layout
from draftwood.verify_kernels.triton.device import DeviceProperties
from draftwood.verify_kernels.triton.experts import TritonExperts, stacked
from draftwood.verify_kernels.triton.gated_delta import TritonGatedDelta
from draftwood.verify_kernels.triton.linear import TritonBlock, TritonLinear
from draftwood.verify_kernels.triton.penalties import penalize
from draftwood.verify_kernels.triton.quantized import SCHEMES, Packed, pack, repack, scheme_that_keeps
from draftwood.verify_kernels.triton.replay import capture
from draftwood.verify_kernels.triton.rowwise import TritonNorm, rms_norm
from draftwood.verify_kernels.triton.sampling import best_tokens, draw_rows
from draftwood.verify_kernels.triton.topk import top_logprobs
from draftwood.verify_kernels.triton.tree import lay_out, walk


class TritonKernels:
    name = backend = "triton"
    quickest_kv_dtype, draft_quantize = "auto", "none"
    gathers_blocks = False
    integer_schemes: Sequence[str] = ("int4", "int8")
    weight_cache: WeightCache | None = None

    def __init__(self, device: torch.device | str, dtype: torch.dtype, gpu: DeviceProperties | None = None) -> None:
        self.device, self.dtype = torch.device(device), dtype
        if self.device.type == "cuda":
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            torch.cuda.set_device(self.device)  # Triton launches on the current device, wherever the tensors are
        self.gpu = gpu or DeviceProperties.of(self.device, dtype)
        kernels = lay_out, draw_rows, top_logprobs, open_level, close_level, walk
        on_gpu = (partial(kernel, self.gpu) for kernel in kernels)
        self.graphs: GraphKernels | None = GraphKernels._make([*on_gpu, TritonCache.move_paths, capture])
        self.autotuner = Autotuner() if self.device.type == "cuda" else None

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
    ) -> TritonLinear:
        stored = self.store(weight, quantize)
        bias = None if bias is None else bias.to(self.device, torch.float32).contiguous()
        width = len(weight) // 2 if gated else len(weight)
        gate = activation if gated else None
        layer = TritonLinear(self.gpu, self.dtype, stored, quantize, bias, norm, width, gate, fp32_output)
        return self.autotuner.tuned(layer, weight.shape[1]) if self.autotuner else layer

    def scheme_that_keeps(self, codes: Codes) -> str | None:
        return scheme_that_keeps(codes)

    def store(self, weight: Weight, quantize: str) -> Tensor | Packed:
        if isinstance(weight, Codes) and scheme_that_keeps(weight) == quantize:
            return Packed(*(part.to(self.device) for part in repack(weight)))
        weight = widened(weight)
        if quantize in SCHEMES:
            return pack(weight.to(self.device), quantize)
        if quantize != "none":
            raise UnsupportedError(f"the triton back end has no {quantize} weights")
        return weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def norm(self, norm: Norm) -> TritonNorm:
        return TritonNorm(self.gpu, self.dtype, norm)

    def experts(
        self, spec: ExpertsSpec, router: Linear, weights: Iterable[ExpertWeights], quantize: str = "none"
    ) -> TritonExperts:
        store = partial(self.store, quantize=quantize)
        layers = [((store(w.gate_up), w.gate_up_bias), (store(w.down), w.down_bias)) for w in weights]
        gate_up, down = (stacked(side, quantize) for side in zip(*layers, strict=True))
        return TritonExperts(self.gpu, self.dtype, spec, router, gate_up, down)

    def gated_delta(self, spec: GatedDeltaSpec, slots: int) -> TritonGatedDelta:
        drafted = torch.zeros(MAX_DRAFTED_ROWS, spec.inputs, dtype=self.dtype, device=self.device)
        return TritonGatedDelta(self.gpu, spec, torch.zeros(slots, *spec.state_shape, device=self.device), drafted)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return soft_cap(logits, cap)

    def fuse(self, blocks: Sequence[Block]) -> Stack:
        return Stack([TritonBlock.of(block) for block in blocks])

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(self.gpu, x, norm, self.dtype)

    def gather(self, *picks: Pick, scale: Tensor | None = None) -> Tensor:
        return gather(picks, scale, self.rms_norm)

    def kv_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int, kv_dtype: str = "auto") -> TritonCache:
        size, dtype = slot_layout(kv_heads, head_dim, self.dtype, kv_dtype)
        data = torch.zeros(layers, pages, PAGE_TOKENS, size, dtype=dtype, device=self.device)
        return TritonCache(self.gpu, data, self.dtype, fp8=kv_dtype == "fp8")

    def page_bytes(self, kv_heads: int, head_dim: int, kv_dtype: str = "auto") -> int:
        size, dtype = slot_layout(kv_heads, head_dim, self.dtype, kv_dtype)
        return PAGE_TOKENS * size * dtype.itemsize

    def penalize(self, logits: Tensor, history: Tensor, slots: Tensor, penalties: Tensor, layout: LogitsLayout) -> None:
        penalize(self.gpu, logits, history, slots, penalties, layout)

    def sample(self, logits: Tensor, how: SamplingMetadata, position: int) -> int:
        draws, (owners, positions) = upload(encode_draws([how]), self.device), upload([[0], [position]], self.device)
        if (token := int(draw_rows(self.gpu, logits[None].contiguous(), draws, owners, positions))) < 0:
            raise FloatingPointError("no token has a finite logit")
        return token

    def rank(self, logits: Tensor, count: int, totals: bool = True) -> Ranking:
        tokens = best_tokens(logits, count)
        return Ranking(tokens.tolist(), logits.gather(1, tokens).tolist(), logits.logsumexp(-1).tolist())

    def reader(self, size_bytes: int) -> Callable[[], object]:
        return torch.ones(size_bytes // 4, device=self.device).sum

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
