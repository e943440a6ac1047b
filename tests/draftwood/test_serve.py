import argparse
import socket
import subprocess

import pytest

import draftwood
from draftwood.cli import main
from draftwood.commands import serve
from draftwood.commands.config_file import fill_from_file
from tests.models import tiny_model
from tests.server.running import DRAFTWOOD, ROOT, SMALL_ENGINE

FILES = {
    "a.toml": 'version=1\nmodel="org/m"\nport=9000\ndraft="off"\nkv-cache-gb=2\nserved_model_name = ["a", "b"]\n',
    "a.YAML": "model: org/m\nport: 9000\ndraft: off\nkv_cache_gb: 2\nserved-model-name: [a, b]\nhost:\n",
    "a.json": '{"model": "org/m", "port": "9000", "draft": "off",\n"kv_cache_gb": 2, "served_model_name": ["a", "b"]}',
}


def parse(path, *flags):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    args = parser.parse_args(flags)
    fill_from_file(args, path, serve.add_arguments)
    return args


def error_line(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    [line] = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_config_file_sets_flags_and_the_command_line_wins(tmp_path, name, encoding):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline="\r\n")
    args = parse(tmp_path / name)
    assert (args.model, args.port, args.draft, args.kv_cache_gb) == ("org/m", 9000, "off", 2.0)
    assert (args.served_model_name, args.host) == (["a", "b"], None)
    args = parse(tmp_path / name, "other", "--port", "0", "--served-model-name", "c")
    assert (args.model, args.port, args.served_model_name, args.draft) == ("other", 0, ["c"], "off")


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("a.toml", "version = 2", "config version 2"),
        ("a.toml", "prot = 1", "unknown setting 'prot'; did you mean port?"),
        ("a.toml", 'port = "many"', "port: invalid int value"),
        ("a.toml", "port = [1, 2]", "port takes one value"),
        ("a.toml", 'quantize = "int3"', "quantize: invalid choice"),
        ("a.toml", "\nport == 1", "line 2"),
        ("a.yaml", "port: 1\n\thost: a", "line 2"),
        ("a.yaml", "port: 1\nport: 2", "port is set twice"),
        ("a.json", '{"max-queue": 1, "max_queue": 2}', "max_queue is set twice"),
        ("a.yaml", "host: [[a]]", "host: expected text or a number"),
        ("a.yaml", "api_key:", "api_key is empty"),
        ("a.yaml", "api-key: ${KEY}", "leave it out and set DRAFTWOOD_API_KEY"),
        ("a.yaml", "api-key: !ENV KEY", "leave it out and set DRAFTWOOD_API_KEY"),
        ("a.toml", 'api_key = "$KEY"', "leave it out and set DRAFTWOOD_API_KEY"),
        ("a.json", '{"model": "${HOME}/model"}', "model names a variable"),
        ("a.toml", 'eager = "sometimes"', "eager must be true or false"),
        ("a.toml", "port = true", "port: expected text or a number"),
        ("a.toml", 'quantize = "int8"\nquantization = "fp8"', "quantize and quantization both set quantize"),
        ("a.yaml", "enable-prefix-caching: false", "cache_salt"),
        ("a.toml", "```toml\nport = 1\n```", "a Markdown fence"),
        ("a.toml", "port =\xa01", "a no-break space"),
        ("a.json", "{\u201cport\u201d: 1}", "curly quotes"),
        ("a.json", '{"served_model_name": "smol\\u0000"}', "served_model_name holds a control character"),
        ("a.toml", 'learn = ""', "learn: the folder's name is empty"),
        ("a.toml", 'capture = " "', "capture: the folder's name is empty"),
        ("a.json", "[]", "expected settings by name"),
        ("a.ini", "", "must end in .toml"),
    ],
)
def test_a_bad_config_file_gives_one_line(tmp_path, capsys, name, text, complaint):
    (tmp_path / name).write_text(text)
    assert complaint in error_line(capsys, "serve", "--config", tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "eager"),
    [
        ("a.toml", "eager = true", True),
        ("a.toml", "eager = false", None),
        ("a.json", '{"eager": true}', True),
        ("a.yaml", "eager: Yes", True),
        ("a.yaml", "eager: off", None),
    ],
)
def test_a_config_file_sets_switches(tmp_path, name, text, eager):
    (tmp_path / name).write_text(text)
    assert parse(tmp_path / name).eager is eager


def test_a_config_file_may_be_in_a_windows_code_page_and_an_empty_one_is_noted(tmp_path):
    (tmp_path / "a.yaml").write_text("served-model-name: modèle français", "cp1252")
    assert parse(tmp_path / "a.yaml").served_model_name == ["modèle français"]
    (tmp_path / "a.yaml").write_text("")
    assert parse(tmp_path / "a.yaml").notes == [f"{tmp_path / 'a.yaml'} sets nothing"]


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"draftwood {draftwood.__version__}\n"


def test_yaml_leaves_text_that_looks_like_a_number_alone(tmp_path):
    (tmp_path / "a.yaml").write_text("api_key: 0123\nserved_model_name: 1.10")
    args = parse(tmp_path / "a.yaml")
    assert (args.api_key, args.served_model_name) == (["0123"], ["1.10"])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["serve", "--port", 70000], "port must be between"),
        (["serve", "--api-key", ""], "api_key is empty"),
        (["serve", "--allowed-origins", "example.com"], "origins such as https://example.com"),
        (["serve", "--max-queue", -1], "max_queue must be"),
        (["serve", "--config", "missing.toml"], "cannot read missing.toml"),
        (["generate", "--prompt", ""], "there is no prompt"),
        (["generate", "--prompt", "Hi", "--top-p", 2], "top_p"),
        (["generate", "./missing", "--prompt", "Hi"], "there is no folder"),
    ],
)
def test_a_bad_flag_gives_one_line(capsys, arguments, complaint):
    assert complaint in error_line(capsys, *arguments)


def test_a_taken_port_gives_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in error_line(capsys, "serve", "--port", port)


def serve_fails(*arguments):
    command = [*DRAFTWOOD, "serve", *map(str, arguments), "--port", "0", *SMALL_ENGINE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 1
    assert f"loading {arguments[0]}" in result.stdout
    [line] = result.stderr.splitlines()
    return line


def test_a_wrong_model_gives_one_line(tmp_path):
    assert "there is no folder" in serve_fails(tmp_path / "missing")


def test_a_draft_for_another_model_gives_one_line(tmp_path):
    [draft] = (ROOT / "drafts" / "weights").glob("*360*")
    assert "draft" in serve_fails(tiny_model(tmp_path), "--draft", draft).removeprefix("draftwood")


@pytest.mark.parametrize(
    ("flags", "state", "complaint"),
    [
        ("--learn-max-mb 5", None, "needs --learn DIR"),
        ("--learn DIR --learn-max-mb 0", None, "must be above 0"),
        ("--learn DIR --learn-device tpu", None, "must be cpu, cuda"),
        ("--learn DIR --draft off", None, "cannot go with --draft off"),
        ("--learn DIR --replicas 2", None, "works with one engine"),
        ("--learn DIR/learn.json", "{}", "cannot learn in"),
        ("--learn DIR", "{", "Delete learn.json; the learned drafts are kept"),
        ("--learn DIR", '{"format_version": 2}', "upgrade draftwood"),
    ],
)
def test_what_learning_cannot_start_with_gives_one_line(tmp_path, capsys, flags, state, complaint):
    if state:
        (tmp_path / "learn.json").write_text(state)
    assert main(["serve", "--port", "0", *flags.replace("DIR", str(tmp_path)).split()])
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line
