import argparse
import logging
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from draftwood.commands import distill, serve_flags
from draftwood.commands.engine_flags import engine_settings
from draftwood.server.engine_client.worker import load_engine
from draftwood.server.telemetry.advice import Advice, Advisor, remedies
from draftwood.server.telemetry.dashboard.monitor import Monitor
from draftwood.spec.config import EngineConfig, LoraModule
from draftwood.spec.outputs import StepStats
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.scheduling.request import Request
from tests.engines import drive, make_engine
from tests.server.telemetry.dashboard.samples import INFO

REMEDY = Advice("Do this:", ["draftwood distill m", "draftwood serve m"])
POOR = StepStats(decoding=1, tokens=1, stage_s={"forward": 0.01}, plain_s=0.0125, spare_compute=True, temperature=1)
GOOD, FULL = replace(POOR, plain_s=0.0135), replace(POOR, spare_compute=False, plain_s=0.01)


def watching(remedy="distill"):
    monitor = Monitor("m", advisor=Advisor({"distill": REMEDY}))
    monitor.start(replace(INFO, remedy=remedy))
    return monitor


def advice_after(monitor, steps, requests=12, tokens=100):
    for _ in range(requests):
        for step in steps * (tokens // len(steps)):
            monitor.on_step(step)
        monitor.on_request(0.1, 0.01, 0)
    return monitor.curves()["advice"]


def test_a_poor_draft_is_logged_once_and_shown_for_as_long_as_it_is_poor(caplog):
    monitor = watching()
    text = "Drafts give a speed-up of only 1.25 here, with compute to spare. Do this:"
    assert advice_after(monitor, [POOR]) == {"text": text, "commands": REMEDY.commands}
    assert advice_after(monitor, [GOOD], requests=40) is None
    monitor.start(replace(INFO, remedy="distill"))
    assert advice_after(monitor, [POOR], requests=40)
    assert caplog.messages == [f"{text}\n    draftwood distill m\n    draftwood serve m"]


def test_a_new_draft_is_judged_afresh():
    monitor = watching()
    assert advice_after(monitor, [POOR])
    monitor.on_draft("another")
    assert advice_after(monitor, [POOR], requests=5) is None and advice_after(monitor, [POOR], requests=5)


@pytest.mark.parametrize(
    ("steps", "traffic"),
    [
        ([GOOD], {}),
        ([GOOD, StepStats(prompt_rows=500, stage_s={"forward": 1}, plain_s=1)], {"tokens": 200}),
        ([FULL], {}),
        ([FULL, FULL, FULL, POOR], {}),
        ([replace(POOR, prompt_rows=64)], {}),
        ([replace(POOR, temperature=1.5)], {}),
        ([POOR, replace(POOR, dropped=["head"])], {}),
        ([POOR], {"requests": 9}),
        ([POOR], {"requests": 2, "tokens": 2000}),
    ],
    ids=["good", "long prompts", "full", "mostly full", "beside prompts", "hot", "dropped", "few tokens", "few calls"],
)
def test_nothing_is_advised_where_the_draft_is_not_the_cause(caplog, steps, traffic):
    assert advice_after(watching(), steps, **traffic) is None and not caplog.messages


def test_nothing_is_advised_without_a_remedy():
    assert advice_after(watching(None), [POOR]) is None


def test_a_step_says_whether_compute_was_spare_and_how_hot_it_was(tiny_llama, monkeypatch):
    engine = make_engine(tiny_llama)
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    engine.runner.controller.costs = StepCosts({1: 0.010, 4: 0.011, 16: 0.040})
    for count, spare in ((1, True), (4, False)):
        samplings = [SamplingParams(temperature=n / 2) for n in range(count)]
        requests = [
            Request(id=str(n), prompt=[5], max_tokens=4, ignore_eos=True, sampling=s) for n, s in enumerate(samplings)
        ]
        steps = [step for step in drive(engine, requests)[1] if step.decoding == count]
        assert {(step.spare_compute, step.temperature) for step in steps} == {(spare, (count - 1) / 2)}


def parsed(command):
    program, name, *words = shlex.split(command)
    {"serve": serve_flags, "distill": distill}[name].add_arguments(parser := argparse.ArgumentParser(program))
    return parser.parse_args(words)


def advisor(flags):
    args = parsed(f"draftwood serve {flags}")
    return serve_flags.server_config(args, EngineConfig(**engine_settings(args))).advisor


def test_the_commands_parse_and_keep_the_engines_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("it's my $model", "my-draft"):
        Path(folder).mkdir()
    engine = EngineConfig(model="it's my $model", draft="my-draft", quantize="int8", eager=True, kv_cache_gb=0.5)
    engine = replace(engine, lora_modules=[LoraModule("a=b", "org/a"), LoraModule("c", "org/c", "base")], max_loras=1)
    whole = replace(engine, model=str(tmp_path / engine.model), draft=str(tmp_path / "my-draft"))
    found = {name: list(map(parsed, advice.commands)) for name, advice in remedies(engine, None, False).items()}
    served = {name: EngineConfig(**engine_settings(commands[-1])) for name, commands in found.items()}
    assert served == {
        "auto": replace(whole, draft="auto"),
        "distill": replace(whole, draft="./my-draft-2"),
        "adapt": whole,
    }
    assert (found["distill"][0].model, found["distill"][0].out) == (whole.model, Path("my-draft-2"))
    assert found["adapt"][0].learn == Path("my-learned")


def test_the_advice_follows_the_servers_flags_and_holds_no_key():
    found = advisor("org/m --revision v2 --capture /data/seen --api-key secret").remedies
    fit, new = parsed(found["adapt"].commands[0]), parsed(found["distill"].commands[0])
    assert (fit.model, fit.lora, fit.init, fit.prompts) == ("org/m@v2", True, "auto", Path("/data/seen"))
    assert (new.lora, new.prompts) == (False, Path("/data/seen")) and "secret" not in str(found)
    record, fit, served = map(parsed, advisor("org/m --replicas 2").remedies["adapt"].commands)
    assert (record.capture, fit.out) == (fit.prompts, Path(served.draft)) and not record.learn
    assert parsed(advisor("org/lora --base-model org/m").remedies["distill"].commands[0]).model == "org/m"
    assert advisor("org/m --learn here").remedies == {}


@pytest.mark.parametrize(
    ("flags", "bits"),
    [("", 32), ("--dtype float16", 16), ("--quantize none", 0), ("--quantize int8", 0), ("--backend reference", 0)],
)
def test_a_cpu_server_with_no_quantize_flag_names_int8_once(tiny_llama, caplog, monkeypatch, flags, bits):
    monkeypatch.setattr("draftwood.spec.scheduling.costs.PROBE_BUDGET_S", 0)
    flags = f"{tiny_llama} --device cpu --threads 1 --kv-cache-gb 0.01 --draft off {flags}"
    info = load_engine(EngineConfig(**engine_settings(parsed(f"draftwood serve {flags}")))).info
    monitor = Monitor("m", advisor=advisor(flags))
    with caplog.at_level(logging.INFO, "draftwood.server"):
        monitor.start(info)
        monitor.start(info)
    notes = [message for message in caplog.messages if message.startswith("--quantize int8 would")]
    assert [f"from {bits} bits to 8" in note for note in notes] == [True] * bool(bits)
