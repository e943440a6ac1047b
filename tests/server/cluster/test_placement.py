from collections import Counter

import pytest

from draftwood.cli import main
from draftwood.server.cluster.fleet import SILENT_S, Fleet
from draftwood.server.cluster.placement import MOST_EXTRA_REQUESTS, Prefixes, block_names, rank_replicas
from draftwood.server.cluster.reports import Report
from draftwood.spec.outputs import StepStats
from draftwood.spec.scheduling.request import ModelInfo, Request


def names(prompt, salt=None):
    return block_names(Request(id="", prompt=list(prompt), max_tokens=1, cache_salt=salt))


def place(prompts):
    prefixes, loads = {"a": Prefixes(), "b": Prefixes()}, Counter()
    for prompt in prompts:
        best = rank_replicas(names(prompt), prefixes, loads)[0]
        prefixes[best].add(names(prompt))
        loads[best] += 1
    return sorted(loads.values())


def test_a_short_shared_system_prompt_does_not_unbalance_the_load():
    assert place([*range(40), *[n] * 500] for n in range(8)) == [4, 4]


def test_a_long_shared_prefix_keeps_to_one_replica_until_that_is_busy():
    prompts = [[*range(5000), n] for n in range(40)]
    assert place(prompts[:MOST_EXTRA_REQUESTS]) == [MOST_EXTRA_REQUESTS]
    assert place(prompts) == [20, 20]


def test_prefixes_are_kept_apart_by_salt_and_forgotten_from_their_ends():
    prefixes = Prefixes(capacity_tokens=128)
    prefixes.add(names(range(128)))
    assert prefixes.known_tokens(names(range(128), "salt")) == 0
    prefixes.add(names([7] * 64))
    assert prefixes.known_tokens(names(range(128))) == 64


def test_gauges_are_summed_over_the_replicas_that_still_speak():
    tokens = {"vocab_size": 9, "max_model_len": 9, "eos_tokens": frozenset(), "sampling_defaults": {}}
    info, fleet = ModelInfo(**tokens, kv_pages=100, page_tokens=16, backend="cpu", draft="off"), Fleet()
    for name, decodes, now_s, running in [("a", True, 0, 1), ("b", True, 2, 2), ("prefill", False, 2, 4)]:
        fleet.update(Report(name, decodes, info, []), now_s).last = StepStats(running=running, used_pages=10 * running)
    assert fleet.total(StepStats(tokens=5), fleet.info().kv_pages) == StepStats(running=7, used_pages=30, tokens=5)
    assert fleet.forget_silent(SILENT_S + 1)
    assert fleet.total(StepStats(), 200) == StepStats(running=6, used_pages=40)


@pytest.mark.parametrize("flags", ["--replicas 0", "--replicas 3 --max-replicas 2", "--prefill-replicas -1"])
def test_impossible_counts_are_refused_in_one_line(flags, capsys):
    assert main(["serve", "--port", "0", *flags.split()]) == 1
    assert "replicas must be at least" in capsys.readouterr().err


def test_without_ray_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr("draftwood.server.cluster.launch.find_spec", lambda name: None)
    assert main(["serve", "--port", "0", "--replicas", "2"]) == 1
    assert "`cluster` extra" in capsys.readouterr().err
