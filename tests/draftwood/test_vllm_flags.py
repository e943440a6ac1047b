import contextlib
import json
import re
import shlex

import httpx
import pytest

from draftwood.cli import main
from draftwood.commands import serve as serve_command
from draftwood.commands import serve_flags, vllm_flags
from draftwood.commands.arguments import normalize_arguments
from draftwood.commands.config_file import fill_from_file
from draftwood.commands.engine_flags import engine_settings
from draftwood.spec.config import EngineConfig
from tests.server import scripted
from tests.server.running import ROOT, serve

PAGE = "https://chat.example"


@pytest.fixture
def parse(monkeypatch):
    def parse(line):
        parsed = []
        monkeypatch.setattr(serve_command, "run", parsed.append)
        assert main(["serve", *shlex.split(line)]) == 0
        if parsed[0].config:
            fill_from_file(parsed[0], parsed[0].config, serve_flags.add_arguments)
        return parsed[0]

    return parse


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--model org/m -tp 2 --enforce-eager", {"model": "org/m", "tensor_parallel_size": 2, "eager": True}),
        ("m --dtype half --kv_cache_dtype=fp8_e4m3", {"model": "m", "dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("--max-model-len 4k --max-num-batched-tokens 2K", {"max_model_len": 4000, "max_step_rows": 2048}),
        ("--max_model_len 25.6k -q fp8", {"max_model_len": 25600, "quantize": "fp8"}),
        ("--max-model-len -1 --kv-cache-memory-bytes 512M", {"kv_cache_gb": 0.5}),
        ("--revision v1 --tokenizer t --base-model b", {"revision": "v1", "tokenizer": "t", "base_model": "b"}),
        ("--gpu-memory-utilization 0.8", {"gpu_memory_utilization": 0.8}),
        ("""--speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'""", {"draft": "lookup"}),
        ("--speculative-config.method eagle3 --speculative_config.model=org/a_b.c", {"draft": "org/a_b.c"}),
        ("-sc.model org/head -sc.revision v2", {"draft": "org/head@v2"}),
        ("--speculative-model org/small --num-speculative-tokens 5", {"draft": "org/small"}),
        ("m -q awq_marlin", {"model": "m"}),
        (
            "-O3 -pp 1 --trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes m",
            {"model": "m", "pipeline_parallel_size": 1},
        ),
    ],
)
def test_vllms_flags_set_ours(parse, line, settings):
    assert engine_settings(parse(line)) == settings


def test_several_served_names_may_follow_one_flag_unless_one_of_them_is_the_model(parse):
    assert parse("m --served-model-name a b_c --port 1").served_model_name == ["a", "b_c"]
    args = parse("--served-model-name a m")
    assert (args.model, args.served_model_name) == ("m", ["a"])


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--quantization bitsandbytes", "--quantize int8, int4 or fp8"),
        ("--lora-dtype float16", "--dtype"),
        ("""--speculative-config '{"method": "medusa", "model": "a"}'""", "eagle3"),
        ("--speculative-config {method:ngram}", "JSON object"),
        ("""--override-generation-config '{"temperature": -1}'""", "temperature must be between"),
        ("""--speculative-config '{"method": "ngram", "model": "a"}'""", "takes no model"),
        ("--max-logprobs 100", "up to 20"),
        ("--config a.toml --config b.toml", "given twice"),
        ("--hf-token hf_secret", "HF_TOKEN"),
    ],
)
def test_a_flag_that_cannot_be_honoured_says_what_to_use(capsys, line, advice):
    assert main(["serve", "m", *shlex.split(line)]) == 1
    [error] = capsys.readouterr().err.splitlines()
    assert line.split()[0] in error and advice in error and "hf_secret" not in error


def test_vllms_config_file_works_and_the_command_line_wins(parse, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: org/m\nenforce-eager: true\nmax-model-len: 4K\ntrust-remote-code: false\ndata-parallel-size: 2\n"
        "speculative-config:\n  method: ngram\n  num_speculative_tokens: 3\nuvicorn-log-level: info\n"
    )
    args = parse(f"--config {tmp_path}/a.yaml")
    assert engine_settings(args) == {"model": "org/m", "eager": True, "max_model_len": 4096, "draft": "lookup"}
    assert args.replicas == 2 and len(args.notes) == 3
    assert parse(f"--config {tmp_path}/a.yaml --draft off").draft == "off"


def test_vllms_variable_for_the_key_still_guards_the_server(parse, monkeypatch):
    monkeypatch.delenv("DRAFTWOOD_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert serve_flags.server_config(parse("m"), EngineConfig()).api_key == ["secret"]


@pytest.mark.parametrize("line", ["m --api-key a --api-key b", "m --api-key a b --port 1", "--api_key=a --api-key b m"])
def test_every_key_counts(parse, caplog, line):
    assert serve_flags.server_config(parse(line), EngineConfig()).api_key == ["a", "b"]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--port 1 --port 2", "port", 2),
        ("--model a b", "model", "b"),
        ("a --model b", "model", "b"),
        ("-q fp8 --quantize int8", "quantize", "int8"),
        ("--draft off -sc.method ngram", "draft", "lookup"),
    ],
)
def test_a_value_that_a_later_one_replaces_is_noted(parse, caplog, line, name, value):
    assert getattr(parse(line), name) == value
    assert caplog.messages == [f"--{name} is set more than once, and the last value holds"]


def test_objects_add_up_and_their_dotted_values_keep_their_types(parse):
    args = parse("""--override-generation-config '{"top_k": 2}' --override-generation-config.top_p 0.5""")
    assert args.sampling_defaults == {"top_k": 2, "top_p": 0.5}
    [word] = normalize_arguments(["--kwargs.think", "false", "--kwargs.style.tone=dry", "--kwargs.style.level=3"])
    assert json.loads(word.removeprefix("--kwargs=")) == {"think": False, "style": {"tone": "dry", "level": 3}}


def test_a_flag_that_needs_another_is_noted(parse):
    assert list(serve_flags.idle_flags(parse("--capture-max-mb 1 --prefill-min-tokens 9 --prefill-replicas 1"))) == [
        "--capture-max-mb has no effect without --capture"
    ]


def test_the_docs_list_every_flag_that_is_noted_or_refused():
    listed = set(re.findall(r"`(-[\w-]+)", (ROOT / "docs" / "vllm.md").read_text()))
    tables = [*vllm_flags.NEEDLESS, *vllm_flags.REFUSED, *vllm_flags.ONLY]
    assert {name.rstrip("=") for names in tables for name in names.split()} <= listed


def test_a_vllm_recipe_serves_and_only_allowed_origins_may_read_it():
    flags = f"--enable-auto-tool-choice --tool-call-parser hermes --allowed-origins '[\"{PAGE}\"]'"
    flags += """ --override-generation-config '{"top_k": 2}'"""  # the scripted engine's tokens a step
    with serve(scripted.MODEL, *shlex.split(flags), key="secret", command=scripted.COMMAND) as server:
        assert "--tool-call-parser: needless" in server.log()
        assert server.complete("Hi").usage.completion_tokens == 4
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") == 2
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        for origin, allowed, expected in ((PAGE, PAGE, (True, 200, 401)), (f"{PAGE}.other", None, (False, 403, 403))):
            url, body = f"{server.url}/v1/completions", {"prompt": "Hi", "stream": True}
            preflight = httpx.options(url, headers={"origin": origin, **asking})
            served = server.http.post(url, json=body, headers={"origin": origin})
            refused = httpx.post(url, json=body, headers={"origin": origin})
            assert (preflight.is_success, served.status_code, refused.status_code) == expected
            for reply in (preflight, served, refused):
                assert reply.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize(
    "given",
    [
        """--enable-lora --lora-modules sql=org/a=b '{"name": "team/chat", "path": "./c", "base_model_name": null}'""",
        "--lora_modules sql=org/a=b --lora-modules= --lora-modules team/chat=./c",
        "enable-lora: true\nlora-modules:\n  - sql=org/a=b\n  - {name: team/chat, path: ./c}",
        "lora-modules: {sql: org/a=b, team/chat: ./c}",
    ],
)
def test_adapters_are_named_in_each_spelling(parse, tmp_path, given):
    (file := tmp_path / "vllm.yaml").write_text(given)
    config = EngineConfig(**engine_settings(parse(f"m {given}" if given.startswith("-") else f"m --config {file}")))
    assert [(own.name, own.path) for own in config.lora_modules] == [("sql", "org/a=b"), ("team/chat", "./c")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a=b a=c", "two adapters named a"),
        ("m=b", "m names both"),
        ("a=b --no-enable-lora", "enable_lora is off"),
        ("a=b --max-loras 0", "max_loras must be above 0"),
        ("./folder", "NAME=PATH"),
        ("a=", "a line of text"),
        ("""'{"name": "a"}'""", "NAME=PATH"),
        ("""'{"name": "a", "path": "b=c"'""", "NAME=PATH"),
    ],
)
def test_a_wrong_list_of_adapters_gets_one_line(capsys, line, cause):
    with contextlib.suppress(SystemExit):
        assert main(["serve", "m", "--lora-modules", *shlex.split(line)])
    assert cause in capsys.readouterr().err.splitlines()[-1]
