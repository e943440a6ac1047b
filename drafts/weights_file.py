"""Tensors on disk. Our matrices are int8, with a scale for each column and for each group within a row."""

import math
import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftwood.spec.errors import UserError

GROUP = 64


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
        raise UserError(f"{path} is damaged, or is not a file of weights") from None


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"cannot write {path}: {error}") from None
    path.chmod(mode)  # safetensors ignores the umask, which would hide the file from a server's own user


def to_int8(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    stored = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu()
        if tensor.dim() == 2:
            # The columns of `fc` undo the target's outlier channels, so they differ in size by a thousand times.
            columns = tensor.float().square().mean(0).sqrt().clamp(min=1e-20)
            groups = (tensor / columns).unflatten(1, (-1, math.gcd(GROUP, tensor.shape[1])))
            steps = (groups.abs().amax(2) / 127).clamp(min=1e-4).half()
            stored[f"{name}.column_scale"], stored[f"{name}.group_scale"] = columns, steps
            tensor = (groups / steps[..., None]).round().clamp(-127, 127).flatten(1).to(torch.int8)
        stored[name] = tensor.contiguous()
    return stored


def from_int8(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = dict(stored)
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.int8]:
        columns, steps = tensors.pop(f"{name}.column_scale"), tensors.pop(f"{name}.group_scale")
        groups = tensors[name].unflatten(1, (steps.shape[1], -1)) * steps[..., None].float()
        tensors[name] = groups.flatten(1) * columns
    return tensors


def split_tensors(tensors: dict[str, Tensor], most_bytes: int) -> list[dict[str, Tensor]]:
    """Parts of at most that size, but for any one tensor that is larger."""
    parts: list[dict[str, Tensor]] = [{}]
    for name, tensor in tensors.items():
        if parts[-1] and sum(t.nbytes for t in parts[-1].values()) + tensor.nbytes > most_bytes:
            parts.append({})
        parts[-1][name] = tensor
    return parts
