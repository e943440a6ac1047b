"""A GGUF file's settings, and where its tensors lie. Importing this does not import torch.

The `gguf` package gives the format's constants and decodes its tensors. Its reader makes several NumPy arrays for each
of a vocabulary's tokens and merges, which can be most of a million, so the header is walked here.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwood.spec.errors import UserError

MAGIC = b"GGUF"
PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# llama.cpp's name for each architecture that we run, and transformers' `model_type` for it.
ARCHITECTURES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "llama": "llama",
    "mistral3": "llama",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen2vl": "qwen2",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "qwen3vl": "qwen3",
    "qwen3vlmoe": "qwen3_moe",
    "smollm3": "smollm3",
}
NOT_MODELS = {
    "adapter": "a LoRA adapter in llama.cpp's format; name the model's GGUF file, and pass the adapter in peft's",
    "imatrix": "an importance matrix; name the model's own GGUF file",
    "mmproj": "an mmproj file, which reads images or sound for a model; name the model's own GGUF file",
}
STRING, ARRAY, SCALARS = 8, 9, dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class GgufTensor:
    name: str
    kind: str  # such as F16 or Q4_K
    shape: tuple[int, ...]  # in torch's order
    row_bytes: int
    path: Path
    start: int

    @property
    def is_quantized(self) -> bool:
        return self.kind not in ("F32", "F16", "BF16")

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def data(self) -> Any:
        """Its bytes as a NumPy array, [..., row_bytes]. They are mapped from the file, not read."""
        import numpy as np

        return np.asarray(np.memmap(self.path, np.uint8, "c", self.start, (*self.shape[:-1], self.row_bytes)))


@dataclass(frozen=True)
class GgufFile:
    keys: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return self.keys["general.architecture"]


def is_gguf(path: Path) -> bool:
    """Ollama keeps GGUF files under names with no suffix."""
    if not path.is_file():
        return False
    if path.suffix.lower() == ".gguf":
        return True
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def parts_of(file: str) -> list[str]:
    """The names of all of a model's files, from that of any one."""
    count = int(part[1]) if (part := PART.search(file)) else 0
    return [PART.sub(f"-{index + 1:05}-of-{count:05}", file) for index in range(count)] or [file]


def read_gguf(path: Path) -> GgufFile:
    """All the parts of a model that we can run."""
    paths = [path.with_name(name) for name in parts_of(path.name)]
    if missing := [part.name for part in paths if not part.is_file()]:
        raise UserError(f"{path} is one of {len(paths)} parts, and {missing[0]} is not beside it")
    first, *others = parts = [read_part(part) for part in paths]
    for index, (part, name) in enumerate(zip(parts, paths, strict=True)):
        number, count = part.keys.get("split.no", 0), part.keys.get("split.count") or 1
        if (number, count) != (index, len(paths)):
            raise UserError(
                f"{name} is part {number + 1} of {count}, so its name must end in -{number + 1:05}-of-{count:05}.gguf"
            )
    whole = GgufFile(first.keys, {name: tensor for part in parts for name, tensor in part.tensors.items()})
    if others and len(whole.tensors) != first.keys.get("split.tensors.count"):
        raise UserError(f"the parts of {path} do not come from one split: their tensors do not add up")
    architecture = str(first.keys.get("general.architecture"))
    if what := NOT_MODELS.get("mmproj" if architecture == "clip" else str(first.keys.get("general.type"))):
        raise UserError(f"{path} is {what}")
    if architecture not in ARCHITECTURES:
        raise UserError(
            f"{path} has the architecture {architecture}, which is not supported in GGUF; name the original model, "
            f"or a file of {', '.join(ARCHITECTURES)}"
        )
    return whole


def read_part(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            if (start := file.read(32)).startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
            if not start.startswith(MAGIC):
                why = f"it starts with {start[:12]!r}" if start else "it is empty"
                raise UserError(f"{path} is not a GGUF file: {why}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                part, size = Header(data, path).read(), len(data)
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (EOFError, struct.error):
        raise UserError(f"{path} is truncated: it ends inside its header; download it again") from None
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        raise UserError(f"{path} has a damaged header; download it again") from None
    if (needed := max((tensor.start + tensor.size_bytes for tensor in part.tensors.values()), default=0)) > size:
        raise UserError(f"{path} is truncated: it has {size:,} of its {needed:,} bytes; download it again")
    return part


class Header:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self.data, self.path, self.at = data, path, len(MAGIC)

    def read(self) -> GgufFile:
        version, tensor_count, key_count = self.numbers("IQQ")
        if version not in (2, 3):
            kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise UserError(f"{self.path} is {kind}, which is not supported")
        keys = {self.string(): self.value(*self.numbers("I")) for _ in range(key_count)}
        entries: list[tuple[Any, ...]] = [
            (self.string(), self.numbers(f"{self.numbers('I')[0]}Q")[::-1], *self.numbers("IQ"))
            for _ in range(tensor_count)
        ]
        start = self.at + -self.at % keys.get("general.alignment", 32)
        tensors = (self.tensor(name, shape, kind, start + offset) for name, shape, kind, offset in entries)
        return GgufFile(keys, {tensor.name: tensor for tensor in tensors})

    def tensor(self, name: str, shape: tuple[int, ...], number: int, start: int) -> GgufTensor:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if number not in GGML_QUANT_SIZES:
            raise UserError(f"{name} in {self.path} has the type number {number}, which the gguf package does not know")
        block, block_bytes = GGML_QUANT_SIZES[kind := GGMLQuantizationType(number)]
        if shape[-1] % block or not all(shape):
            raise ValueError(name)
        return GgufTensor(name, kind.name, shape, shape[-1] // block * block_bytes, self.path, start)

    def numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self.data, self.at)
        self.at += struct.calcsize(f"<{codes}")
        return values

    def string(self) -> str:
        start = self.at + 8
        self.at = start + int.from_bytes(self.data[self.at : start], "little")
        if self.at > len(self.data):
            raise EOFError
        return self.data[start : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.string()
        if kind == ARRAY:
            kind, count = self.numbers("IQ")
            if count > len(self.data):
                raise EOFError
            if kind in SCALARS:
                return list(self.numbers(f"{count}{SCALARS[kind]}"))
            return [self.value(kind) for _ in range(count)]
        [number] = self.numbers(SCALARS[kind])
        return float(f"{number:.7g}") if SCALARS[kind] == "f" else number  # 0.7, as it was set, and not 0.699999988
