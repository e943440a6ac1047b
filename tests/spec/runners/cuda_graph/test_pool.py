import pytest
import torch

from draftwood.spec.config import EngineConfig
from draftwood.spec.scheduling.pool_size import GB, pool_sizes

PAGE_BYTES = 2 << 20  # of an 8B model


@pytest.mark.parametrize(("free_gb", "least_gb", "most_gb"), [(64, 50, 60), (8, 4, 5), (2, 1, 1)])
def test_a_gpus_pool_takes_most_of_the_free_memory_and_leaves_headroom(monkeypatch, free_gb, least_gb, most_gb):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gb * GB, 80 * GB))
    pages, _ = pool_sizes(EngineConfig(), torch.device("cuda", 0), 131072, PAGE_BYTES)
    assert least_gb * GB <= pages * PAGE_BYTES <= most_gb * GB
