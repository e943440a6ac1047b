"""Linear layers: which kernels run for a given weight and number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.verify_kernels.batch import MAX_TREE_ROWS, Batch, upload
from draftwood.verify_kernels.interface import Activation, Block, LoraMapping, Loras, Norm
from draftwood.verify_kernels.triton.device import DeviceProperties
from draftwood.verify_kernels.triton.fused import FUSED_ROWS, FusedTile, can_fuse_norm, fused_linear, fused_tiles
from draftwood.verify_kernels.triton.lora import StackedLoras
from draftwood.verify_kernels.triton.quantized import Packed, pack, product_tiles, quantized_product, widened_product
from draftwood.verify_kernels.triton.rowwise import finish, rms_norm
from draftwood.verify_kernels.triton.w8a8 import has_scaled_mm, has_w8a8, scaled_mm_product, w8a8_product, w8a8_stages

READ_BOUND_ROWS = 256  # above this, arithmetic takes longer than reading the weights
TIMED_ROWS = (16, MAX_TREE_ROWS, 128, READ_BOUND_ROWS, 1024)

Product = Callable[[DeviceProperties, Tensor, Packed, str], Tensor]


def timed_rows(rows: int) -> int:
    """The size whose timings hold for so many rows."""
    return next((size for size in TIMED_ROWS if rows <= size), TIMED_ROWS[-1])


def float32_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of half-precision operands. torch has `out_dtype` on GPUs alone."""
    return F.linear(x.float(), weight.float()) if x.is_cpu else torch.mm(x, weight.T, out_dtype=torch.float32)


@dataclass
class TritonLinear:
    gpu: DeviceProperties
    dtype: torch.dtype
    weight: Tensor | Packed
    scheme: str
    bias: Tensor | None  # float32
    norm: Norm | None
    width: int  # of the result
    activation: Activation | None  # if it is gated
    fp32_output: bool
    fuses: bool = True  # whether a few rows take the one-launch kernel in place of the library's product
    fused_tile: FusedTile | None = None  # in place of the likeliest
    quickest: dict[int, Product] = field(default_factory=dict)  # of a quantised weight, by `timed_rows`
    loras: StackedLoras | None = None

    @property
    def stored(self) -> tuple[Tensor, ...]:
        return (self.weight,) if isinstance(self.weight, Tensor) else self.weight

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored)

    def is_one_launch(self, rows: int) -> bool:
        return self.fuses and self.scheme == "none" and rows <= FUSED_ROWS and not self.loras

    @property
    def fused_tiles(self) -> list[FusedTile]:
        return fused_tiles(self.gpu, self.dtype, normed=self.norm is not None and can_fuse_norm(self.dtype))

    def quantized_products(self, rows: int) -> dict[str, Product]:
        """The ways to multiply so many rows by a quantised weight, the likeliest first."""
        gpu = self.gpu
        tiled: dict[str, Product] = {
            str(tile): partial(quantized_product, tile=tile) for tile in product_tiles(gpu, rows, self.dtype)
        }
        # Activations keep their precision in logits, which are sensitive, and in a step that may be one request's tree.
        if self.fp32_output or rows <= MAX_TREE_ROWS:
            return tiled
        large: dict[str, Product] = {}
        if has_w8a8(gpu, self.scheme):
            large |= {f"w8a8, {stages} stages": partial(w8a8_product, stages=stages) for stages in w8a8_stages(gpu)}
        if has_scaled_mm(gpu, self.scheme, len(self.stored[0]), self.dtype):
            large["torch._scaled_mm"] = scaled_mm_product
        large["widened for the library"] = widened_product
        return tiled | large if rows <= READ_BOUND_ROWS else large | tiled

    def candidates(self, rows: int) -> dict[str, "TritonLinear"]:
        """This layer with each kernel and tile that is worth timing on so many rows, by name."""
        if self.scheme != "none":
            products = self.quantized_products(rows).items()
            return {name: replace(self, quickest={timed_rows(rows): product}) for name, product in products}
        tiles = self.fused_tiles if rows <= FUSED_ROWS else []
        fused = {str(tile): replace(self, fuses=True, fused_tile=tile) for tile in tiles}
        return fused | {"the library's product": replace(self, fuses=False)}

    def products(self, x: Tensor) -> Tensor:
        """[parts, rows, outputs], to be summed over the parts."""
        products = self.base_products(x)
        if self.loras and (ids := self.loras.mapping.ids) is not None:
            self.loras.add(x, products[0], ids)
        return products

    def base_products(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, Packed):
            product = self.quickest.get(timed_rows(len(x))) or next(iter(self.quantized_products(len(x)).values()))
            return product(self.gpu, x, self.weight, self.scheme)
        if self.fp32_output and self.dtype != torch.float32:  # as the fused kernel, which never rounds its sums
            return float32_product(x, self.weight)[None]
        return F.linear(x, self.weight)[None]

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        adds, norm, one_launch = add_to is not None, self.norm, self.is_one_launch(len(x))
        if norm is None:
            x = x.to(self.dtype)
        elif not (one_launch and can_fuse_norm(self.dtype)):
            x, norm = rms_norm(self.gpu, x, norm, self.dtype), None
        if self.scheme == "none" and not (
            one_launch or adds or self.activation or self.fp32_output or self.bias is not None
        ):
            return self.products(x)[0]

        dtype = torch.float32 if self.fp32_output else self.dtype
        out = x.new_empty(len(x), self.width, dtype=dtype) if add_to is None else add_to
        assert out.is_contiguous()
        if one_launch:
            weight, tile = self.stored[0], self.fused_tile or self.fused_tiles[0]
            fused_linear(self.gpu, x.contiguous(), norm, weight, self.bias, out, self.activation, tile, adds=adds)
        else:
            finish(self.gpu, self.products(x.contiguous()), self.bias, out, self.activation, adds=adds)
        return out

    def replace_rows(self, rows: Sequence[int], weight: Tensor) -> None:
        device = self.stored[0].device
        weight = upload(weight, device, weight.dtype) if weight.is_cpu else weight
        fresh = (weight.to(self.dtype),) if self.scheme == "none" else pack(weight, self.scheme)
        for old, new in zip(self.stored, fresh, strict=True):
            old.index_copy_(0, upload(list(rows), device), new)

    def add_loras(self, mapping: LoraMapping, loras: Loras) -> None:
        if loras:
            weight = self.stored[0]
            self.loras = StackedLoras.of(self.gpu, mapping, loras, len(weight), self.dtype, weight.device)


class TritonBlock(Block):
    """The mixer's result joins the residual in the same launch as the norm that follows."""

    def __init__(self, block: Block, out: TritonLinear, project: TritonLinear, norm: Norm) -> None:
        super().__init__(block.mixer, block.feed_forward)
        self.out, self.norm = out, norm
        self.after_norm = replace(block.feed_forward, project=replace(project, norm=None))

    @classmethod
    def of(cls, block: Block) -> Block:
        """The block itself, if its parts do not allow that."""
        if type(block) is not Block:
            return block
        match block.mixer.out, block.feed_forward.project:
            case TritonLinear(bias=None) as out, TritonLinear(norm=Norm() as norm) as project if (
                not block.mixer.post_norm
            ):
                return cls(block, out, project, norm)
        return block

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        if self.out.is_one_launch(len(x)):
            return super().__call__(x, residual, batch)
        products = self.out.products(self.mixer.inner(x, batch))
        normed = rms_norm(self.out.gpu, residual, self.norm, self.out.dtype, products)
        self.after_norm(normed, residual, batch)
