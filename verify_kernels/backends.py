"""Choosing a back end."""

import logging

import torch

from draftwood.verify_kernels.errors import UnsupportedError
from draftwood.verify_kernels.interface import Kernels

log = logging.getLogger(__name__)


def gpu_fault() -> str | None:
    """Why torch cannot use the GPUs that the driver lists. Usually the driver is older than torch's build needs."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"this machine has a GPU that torch cannot use: {' '.join(str(error).split())}"
    return None


def find_device(name: str) -> torch.device:
    if name == "auto":
        if fault := gpu_fault():
            log.warning("running on the CPU, because %s", fault)
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise UnsupportedError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and (fault := gpu_fault()):
        raise UnsupportedError(fault)
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UnsupportedError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or 0)) if kind == "cuda" else torch.device("cpu")


def load_kernels(
    backend: str = "auto", device: str = "auto", dtype: torch.dtype = torch.float32, threads: int | None = None
) -> Kernels:
    place = find_device("cpu" if backend == "cpu" and device == "auto" else device)
    if place.type == "cuda":
        torch.cuda.set_device(place)
    if backend == "reference":
        from draftwood.verify_kernels.reference import ReferenceKernels

        return ReferenceKernels(place)
    if backend == "triton" or (backend == "auto" and place.type == "cuda"):
        from draftwood.verify_kernels.triton.backend import TritonKernels

        return TritonKernels(place, dtype)
    if place.type != "cpu":
        raise UnsupportedError(f"the cpu back end cannot run on {place}")
    from draftwood.verify_kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, threads)
