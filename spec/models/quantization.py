"""Reading checkpoints that are already quantised. The tensors beside a weight tell which format it is in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.verify_kernels.codes import Codes

METHODS = ("awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4")
COMPRESSED_FORMATS = [f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "mxfp4-pack", "nvfp4-pack")]
COMPRESSED_FORMATS += ["dense", "mixed-precision"]
PACKED_NAMES = {
    "weight": ("weight_packed", "qweight"),
    "gate_up_proj": ("gate_up_proj_blocks",),
    "down_proj": ("down_proj_blocks",),
}
FP4_VALUES = torch.tensor(
    [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], dtype=torch.float16
)
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in a word

Read = Callable[[str], Tensor | None]  # the tensor of that name in the weight's module, if there is one


@dataclass(frozen=True)
class Quantization:
    method: str | None = None
    block: tuple[int, int] | None = None  # of outputs and inputs that share a scale
    zeros_less_one: bool = False  # GPTQ's first format

    @classmethod
    def of(cls, config: dict[str, Any], name: str) -> "Quantization":
        """From config.json."""
        settings = config.get("quantization_config") or config.get("quantization")
        if not settings:
            return cls()
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if method not in METHODS:
            raise UserError(
                f"{name} has {method or 'quantised'} weights, which are not supported; the supported methods are "
                f"{', '.join(METHODS)}, or use the original with --quantize"
            )
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if key := unsupported_key(settings, method, layout):
            raise UserError(f"the {method} weights of {name} have a {key} that is not supported")
        groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        blocks = [settings.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
        return cls(method, next((tuple(block) for block in blocks if block), None), layout == "gptq")

    def codes(self, read: Read, name: str) -> Codes | None:
        """`name` is the weight's within its module. None if it is not quantised."""
        if (blocks := read(f"{name}_blocks")) is not None:  # MXFP4, as gpt-oss has it
            return scaled("fp4", fp4(blocks.flatten(1)), needed(read, f"{name}_scales"))
        if name == "weight" and (words := read("qweight")) is not None:
            return awq(words, read) if self.method == "awq" else gptq(words, read, self.zeros_less_one)
        stored, scales = first(read, f"{name}_packed", name), first(read, f"{name}_scale_inv", f"{name}_scale")
        if stored is None or scales is None:
            return None
        if read("pre_quant_scale") is not None:
            raise ValueError("pre_quant_scale is not supported")
        if stored.dtype == torch.int32:
            return packed_integers(stored, scales, read)
        if stored.dtype == torch.uint8:
            return nvfp4_or_mxfp4(stored, scales, read)
        if stored.dtype not in (torch.int8, torch.float8_e4m3fn):
            return None
        kind = "int8" if stored.dtype == torch.int8 else "fp8"
        return scaled(kind, stored, scales, read(f"{name}_zero_point"), self.block)


def unsupported_key(settings: dict[str, Any], method: str, layout: str) -> str | None:
    wrong = {
        "version": method == "awq" and str(settings.get("version") or "gemm").lower() != "gemm",
        "bits": method in ("awq", "gptq") and settings.get("bits", 4) not in ((4,) if method == "awq" else (2, 4, 8)),
        "checkpoint_format": method == "gptq" and layout not in ("gptq", "gptq_v2"),
        "format": method == "compressed-tensors" and layout not in COMPRESSED_FORMATS,
        "sparsity_config": (settings.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "transform_config": settings.get("transform_config"),
        "rotation": settings.get("rotation"),
        "adapter": settings.get("adapter"),
    }
    return next((key for key, is_wrong in wrong.items() if is_wrong), None)


def first(read: Read, *names: str) -> Tensor | None:
    return next((tensor for tensor in map(read, names) if tensor is not None), None)


def needed(read: Read, name: str) -> Tensor:
    if (tensor := read(name)) is None:
        raise ValueError(f"its {name} is missing")
    return tensor


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, the lowest bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return (words.contiguous().view(torch.uint8)[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def fp4(pairs: Tensor) -> Tensor:
    return FP4_VALUES[unpacked(pairs, 4).int()]


def scaled(
    kind: str, values: Tensor, scales: Tensor, zeros: Tensor | None = None, block: tuple[int, int] | None = None
) -> Codes:
    """The scales may be for the whole weight, each output, groups of inputs or blocks. Bytes are powers of two."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    (outputs, inputs), grid = values.shape, scales.shape if scales.ndim == 2 else (scales.numel(), 1)
    if not (block and grid == (-(-outputs // block[0]), -(-inputs // block[1]))):
        if outputs % grid[0] or inputs % grid[1]:
            raise ValueError(f"scales of {list(grid)} do not fit a weight of {[outputs, inputs]}")
        block = outputs // grid[0], inputs // grid[1]
    rows = torch.arange(outputs) // block[0]
    zeros = zeros.float().reshape(grid)[rows] if zeros is not None and zeros.float().any() else None
    return Codes(kind, values, scales.reshape(grid)[rows], zeros, block[1])


def integers(bits: int, values: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None) -> Codes:
    """`groups` gives each input's group, where they were quantised out of order."""
    inputs, count = values.shape[1], scales.shape[1]
    size, kind = -(-inputs // count), "uint8" if bits == 8 else f"int{bits}"
    if groups is not None and (groups >= 0).all() and not torch.equal(groups.long(), torch.arange(inputs) // size):
        scales, zeros, size = scales[:, groups.long()], zeros[:, groups.long()], 1
    if bits == 8 and (zeros == 128).all():  # symmetric, and stored with an offset
        return Codes("int8", (values ^ 128).view(torch.int8), scales.float(), None, size)
    return Codes(kind, values, scales.float(), zeros.float(), size)


def awq(words: Tensor, read: Read) -> Codes:
    values, zeros = (
        unpacked(w, 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T for w in (words, needed(read, "qzeros"))
    )
    return integers(4, values, needed(read, "scales").T, zeros, None)


def gptq(words: Tensor, read: Read, zeros_less_one: bool) -> Codes:
    scales, zeros = needed(read, "scales"), needed(read, "qzeros")
    bits = 32 * zeros.shape[1] // scales.shape[1]  # layers may differ
    if bits not in (2, 4, 8):
        raise ValueError(f"{bits} bits are not supported")
    ones = sum(1 << shift for shift in range(0, 32, bits)) if zeros_less_one else 0
    return integers(bits, unpacked(words.T, bits), scales.T, unpacked(zeros + ones, bits).T, read("g_idx"))


def packed_integers(words: Tensor, scales: Tensor, read: Read) -> Codes:
    """compressed-tensors' W4A16 and W8A16."""
    outputs, inputs = needed(read, "weight_shape").tolist()
    if (bits := 32 * words.shape[1] // inputs) not in (2, 4, 8):
        raise ValueError(f"{bits} bits are not supported")
    scales, zeros = scales.reshape(-1, scales.shape[-1]).expand(outputs, -1), read("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpacked(zeros.T, bits).T[:outputs]
    else:
        zeros = torch.full_like(scales, 1 << bits - 1) + (0 if zeros is None else zeros)
    return integers(bits, unpacked(words, bits)[:, :inputs], scales, zeros, read("weight_g_idx"))


def nvfp4_or_mxfp4(pairs: Tensor, scales: Tensor, read: Read) -> Codes:
    if (divisor := read("weight_global_scale")) is not None:  # compressed-tensors
        scales = scales.float() / divisor
    elif (factor := read("weight_scale_2")) is not None:  # ModelOpt
        scales = scales.float() * factor
    return scaled("fp4", fp4(pairs), scales)
