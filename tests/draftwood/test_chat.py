import io
import re
import socket

import pytest

from draftwood.cli import main
from tests.models import tiny_model
from tests.server.running import serve

ENGINE = ["--draft", "lookup", "--tree-rows", "4", "--threads", "1", "--kv-cache-gb", "0.05"]
REQUEST = ["--max-tokens", "40", "--temperature", "0"]
CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), initializer_range=0.02)  # it repeats itself, so lookup drafts


@pytest.fixture(scope="module")
def server(model):
    with serve(model, *ENGINE, key="secret") as running:
        yield running


@pytest.fixture
def chat(monkeypatch, capsys):
    def chat(typed, *arguments, key="secret"):
        monkeypatch.setenv("DRAFTWOOD_API_KEY", key)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return main(["chat", *arguments, *REQUEST]), *capsys.readouterr()

    return chat


def test_a_model_and_its_server_hold_the_conversation_that_the_api_does(chat, model, server):
    messages, replies = [{"role": "system", "content": "Be brief."}], []
    for question in ("Hi", "And [bold]then?"):
        messages.append({"role": "user", "content": question})
        replies.append(server.chat(messages, max_tokens=40, temperature=0).choices[0].message.content)
        messages.append({"role": "assistant", "content": replies[-1]})
    expected = re.sub(CONTROL, "", "".join(f"{reply}\n" for reply in [*replies, replies[0]]))
    typed = "Hi\n\nAnd [bold]then?\n/clear\nHi\n/exit\nUnread\n"
    for target in ([model, *ENGINE], [server.url], ["--url", f"{server.url}/v1/"]):
        assert chat(typed, *target, "--system", "Be brief.")[:2] == (0, expected)


def test_drafted_tokens_are_coloured(chat, server, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, err = chat("Hi\n", server.url)
    assert "\x1b[33m" in out and "lookup" in err


def test_what_goes_wrong_is_one_line(chat, server):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        cases = {
            "set DRAFTWOOD_API_KEY": chat("Hi\n", server.url, key="wrong\N{EN DASH}key"),
            "maximum context length": chat("word " * 600, server.url),
            "needs a draftwood server": chat("Hi\n", f"{server.url}/other"),
            "Connection refused": chat("Hi\n", f"http://127.0.0.1:{unlistening.getsockname()[1]}"),
            "the server's to choose": chat("Hi\n", server.url, "--draft", "off"),
        }
    for complaint, (status, out, err) in cases.items():
        assert (status, out, err.count("\n")) == (1, "", 1) and complaint in err
