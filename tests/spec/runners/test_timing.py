from types import SimpleNamespace

import pytest

from draftwood.spec.config import EngineConfig
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.runners import timing
from draftwood.spec.scheduling import costs


def test_slow_timings_are_kept_until_a_pass_shows_that_the_machine_was_busy(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE_ROOT", str(tmp_path))
    checkpoint, passes_s = Checkpoint.open(tiny_llama), []
    model = SimpleNamespace(
        checkpoint=checkpoint, architecture=checkpoint.architecture, kernels=SimpleNamespace(name=""), stages=1
    )
    for module in (timing, costs):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: sum(passes_s)))

    def start(load, **settings):
        """The estimate for one step, and whether more than one pass was timed."""
        passes_s.clear()
        monkeypatch.setattr(
            timing, "dummy_pass", lambda _, rows, keys: passes_s.append(load * (0.2 + 0.01 * rows + 1e-5 * keys * rows))
        )
        return timing.step_costs(EngineConfig(**settings), model, 512).seconds(4, 100, 400), len(passes_s) > 1

    busy, quiet = pytest.approx(3 * 0.244), pytest.approx(0.244)
    assert [start(3), start(3), start(1), start(1), start(3)] == [
        *((busy, True), (busy, False)),
        *((quiet, True), (quiet, False), (quiet, False)),
    ]
    assert start(1, quantize="int4") == (quiet, True)
