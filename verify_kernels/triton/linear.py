"""Linear layers: which kernels run for a given weight and number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import Block, Norm
from draftwood.verify_kernels.triton.device import DeviceProperties, upload
from draftwood.verify_kernels.triton.fused import FUSED_ROWS, can_fuse_norm, fused_linear
from draftwood.verify_kernels.triton.quantized import Packed, pack, quantized_product
from draftwood.verify_kernels.triton.rowwise import finish, rms_norm


@dataclass
class TritonLinear:
    gpu: DeviceProperties
    dtype: torch.dtype
    weight: Tensor | Packed
    scheme: str
    bias: Tensor | None  # float32
    norm: Norm | None
    width: int  # of the result
    gated: bool
    fp32_output: bool
    fuses: bool = True  # whether a few rows take the one-launch kernel in place of the library's product

    @property
    def stored(self) -> tuple[Tensor, ...]:
        return (self.weight,) if isinstance(self.weight, Tensor) else self.weight

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored)

    def is_one_launch(self, rows: int) -> bool:
        return self.fuses and self.scheme == "none" and rows <= FUSED_ROWS

    def products(self, x: Tensor) -> Tensor:
        """[parts, rows, outputs], to be summed over the parts."""
        if isinstance(self.weight, Packed):
            return quantized_product(self.gpu, x, self.weight, self.scheme)
        return F.linear(x, self.weight)[None]

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        adds, norm, one_launch = add_to is not None, self.norm, self.is_one_launch(len(x))
        if norm is None:
            x = x.to(self.dtype)
        elif not (one_launch and can_fuse_norm(self.dtype)):
            x, norm = rms_norm(self.gpu, x, norm, self.dtype), None
        if self.scheme == "none" and not (
            one_launch or adds or self.gated or self.fp32_output or self.bias is not None
        ):
            return self.products(x)[0]

        dtype = torch.float32 if self.fp32_output else self.dtype
        out = x.new_empty(len(x), self.width, dtype=dtype) if add_to is None else add_to
        assert out.is_contiguous()
        if one_launch:
            fused_linear(self.gpu, x.contiguous(), norm, self.stored[0], self.bias, out, adds=adds)
        else:
            finish(self.gpu, self.products(x.contiguous()), self.bias, out, gated=self.gated, adds=adds)
        return out

    def replace_rows(self, rows: Sequence[int], weight: Tensor) -> None:
        device = self.stored[0].device
        weight = upload(weight, device, weight.dtype) if weight.is_cpu else weight
        fresh = (weight.to(self.dtype),) if self.scheme == "none" else pack(weight, self.scheme)
        for old, new in zip(self.stored, fresh, strict=True):
            old.index_copy_(0, upload(list(rows), device), new)


@dataclass
class TritonBlock(Block):
    """Attention's result joins the residual in the same launch as the norm that follows."""

    out: TritonLinear
    gate_up: TritonLinear

    def __post_init__(self) -> None:
        self.after_norm = replace(self.gate_up, norm=None)

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        out, norm = self.out, self.gate_up.norm
        if out.is_one_launch(len(x)) or out.bias is not None or norm is None:
            return super().__call__(x, residual, batch)
        products = out.products(self.attention(self.qkv(x), batch))
        self.down(self.after_norm(rms_norm(out.gpu, residual, norm, out.dtype, products)), residual)
