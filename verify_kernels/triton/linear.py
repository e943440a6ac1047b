"""Linear layers: which kernels run for a given weight and number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.verify_kernels.interface import Norm
from draftwood.verify_kernels.triton.card import Card, upload
from draftwood.verify_kernels.triton.fused import FUSED_ROWS, can_fuse_norm, fused_linear
from draftwood.verify_kernels.triton.quantized import Packed, pack, quantized_product
from draftwood.verify_kernels.triton.rowwise import finish, rms_norm


@dataclass
class TritonLinear:
    card: Card
    dtype: torch.dtype
    weight: Tensor | Packed
    scheme: str
    bias: Tensor | None  # float32
    norm: Norm | None
    width: int  # of the result
    gated: bool
    wide: bool
    fuses: bool = True  # whether a few rows take the one-launch kernel in place of the library's product

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        adds, weight, norm = add_to is not None, self.weight, self.norm
        fuses = self.fuses and isinstance(weight, Tensor) and len(x) <= FUSED_ROWS
        if norm is None:
            x = x.to(self.dtype)
        elif not (fuses and can_fuse_norm(self.dtype)):
            x, norm = rms_norm(self.card, x, norm, self.dtype), None
        x = x.contiguous()
        if isinstance(weight, Tensor) and not (fuses or adds or self.gated or self.wide or self.bias is not None):
            return F.linear(x, weight)

        dtype = torch.float32 if self.wide else self.dtype
        out = x.new_empty(len(x), self.width, dtype=dtype) if add_to is None else add_to
        assert out.is_contiguous()
        if isinstance(weight, Packed):
            products = quantized_product(self.card, x, weight, self.scheme)
            finish(self.card, products, self.bias, out, gated=self.gated, adds=adds)
        elif fuses:
            fused_linear(self.card, x, norm, weight, self.bias, out, adds=adds)
        else:
            finish(self.card, F.linear(x, weight)[None], self.bias, out, gated=self.gated, adds=adds)
        return out

    def replace_rows(self, rows: Sequence[int], weight: Tensor) -> None:
        stored = (self.weight,) if isinstance(self.weight, Tensor) else self.weight
        device = stored[0].device
        weight = upload(weight, device, weight.dtype) if weight.is_cpu else weight
        fresh = (weight.to(self.dtype),) if self.scheme == "none" else pack(weight, self.scheme)
        for old, new in zip(stored, fresh, strict=True):
            old.index_copy_(0, upload(list(rows), device), new)
