import psutil
import pytest

from draftwood.server.engine_client import warm_memory
from draftwood.server.engine_client.process import head_start
from draftwood.spec.config import EngineConfig
from tests.server.running import wait_until

MB = 1 << 20


@pytest.mark.parametrize(("size", "free"), [(100 * MB, 1 << 40), (1 << 50, 200 * MB)])
def test_at_most_half_of_the_free_memory_is_touched_and_all_is_given_back(monkeypatch, size, free):
    def grown():
        return psutil.Process().memory_info().rss - before

    monkeypatch.setattr(warm_memory, "free_memory_bytes", lambda: free)
    before = psutil.Process().memory_info().rss
    with warm_memory.warming(size):
        wait_until(lambda: grown() > 90 * MB)
        assert grown() < 120 * MB
    assert grown() < 20 * MB


def test_a_process_is_told_what_the_last_load_with_its_settings_took():
    warm_memory.note_needed_bytes(EngineConfig(model="warmed"), 12345)
    for config, expected in ((EngineConfig(model="warmed"), "12345"), (EngineConfig(model="other"), "0")):
        with head_start("json", config=config) as spawned:
            assert spawned.process.args[-2:] == [expected, "json"]
