"""KV pages as plain bytes, which can cross processes that have not imported torch."""

import torch

from draftwood.spec.parallel.kv_transfer import PageData
from draftwood.verify_kernels.interface import KVCache


def read_pages(cache: KVCache, pages: list[int]) -> PageData:
    return cache.data.flatten(2).view(torch.uint8)[:, pages].cpu().numpy()


def write_pages(cache: KVCache, pages: list[int], data: PageData) -> None:
    cache.data.flatten(2).view(torch.uint8)[:, pages] = torch.tensor(data, device=cache.data.device)
