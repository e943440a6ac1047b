"""How many pages and recurrent states fit in a device's memory."""

import logging

import torch

from draftwood.spec.config import GB, EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.verify_kernels.batch import MAX_TREE_ROWS
from draftwood.verify_kernels.cpu.machine import free_memory_bytes

log = logging.getLogger(__name__)

CPU_POOL_BYTES = 2 * GB  # by default, or one whole context if that is more
SNAPSHOTS = 32  # of recurrent states, beside those of the running sequences
GPU_HEADROOM_BYTES = 3 * GB  # for activations, logits and graphs


def pool_bytes(config: EngineConfig, device: torch.device, context_bytes: int) -> float:
    on_gpu = device.type == "cuda"
    if config.gpu_memory_utilization and (config.kv_cache_gb or not on_gpu):
        log.warning("gpu_memory_utilization has no effect %s", "beside kv_cache_gb" if on_gpu else "on a CPU")
    if on_gpu:
        torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory_bytes()
    if config.kv_cache_gb:
        if config.kv_cache_gb * GB > free:
            raise UserError(f"kv_cache_gb is {config.kv_cache_gb:g}, but only {free / GB:.1f} GB of memory is free")
        return config.kv_cache_gb * GB
    if on_gpu and config.gpu_memory_utilization:
        total = torch.cuda.mem_get_info(device)[1]
        allowed = config.gpu_memory_utilization * total - torch.cuda.memory_reserved(device)
        if (size := min(allowed, free) - GPU_HEADROOM_BYTES) <= 0:
            raise UserError(f"gpu_memory_utilization is {config.gpu_memory_utilization:g}, which leaves no KV pool")
    elif on_gpu:
        size = max(0.9 * free - GPU_HEADROOM_BYTES, free / 2)
    else:
        size = min(max(CPU_POOL_BYTES, context_bytes), free / 2)
    return size


def pool_sizes(
    config: EngineConfig, device: torch.device, max_len: int, page_bytes: int, state_bytes: int = 0
) -> tuple[int, int]:
    """The pages, and the slots for recurrent states. Those get up to half of the pool."""
    context_pages = pages_for(max_len + MAX_TREE_ROWS)
    size = pool_bytes(config, device, context_pages * page_bytes * (2 if state_bytes else 1))
    slots = max(min(int(size / 2 // state_bytes), config.max_num_seqs + SNAPSHOTS), 1) if state_bytes else 1
    pages = max(int((size - slots * state_bytes) // page_bytes), 0)
    return pages if config.kv_cache_gb else min(pages, config.max_num_seqs * context_pages), slots
