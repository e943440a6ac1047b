import logging

import pytest

import draftwood
from draftwood.cli import main
from draftwood.server.logs import LEVEL_VARIABLE, PrivateFormatter
from tests.server import scripted
from tests.server.running import serve


def test_debug_reaches_the_engines_process_and_logs_no_prompt_or_key(tmp_path):
    (config := tmp_path / "serve.yaml").write_text("log-level: DEBUG")
    with serve(scripted.MODEL, "--config", config, key="hunter2", command=scripted.COMMAND) as server:
        assert server.chat("zebra", **scripted.say("quagga")).choices[0].message.content == "quagga"
        assert server.http.post("/v1/completions", json={"prompt": "zebra", "seed": "zebra"}).status_code == 400
        assert server.http.get("/version").json() == {"version": draftwood.__version__}
        server.http.get("/health")
        server.wait_for_log("DEBUG id=.* GET /health")
        assert "DEBUG the engine's process" in server.log()
        assert [word for word in ("zebra", "quagga", "hunter2") if word in server.log()] == []


def test_a_trace_leaves_out_a_message_that_may_quote_a_request():
    prompt = "zebra"
    with pytest.raises(ValueError, match=prompt) as caught:
        int(prompt)
    record = logging.makeLogRecord({"msg": "failed", "exc_info": (caught.type, caught.value, caught.tb)})
    text = PrivateFormatter().format(record)
    assert "int(prompt)" in text and text.endswith("ValueError") and prompt not in text


def test_a_wrong_level_is_one_line(monkeypatch, capsys):
    monkeypatch.setenv(LEVEL_VARIABLE, "loud")
    assert main(["drafts", "list"]) == 1
    assert capsys.readouterr().err.startswith(f"draftwood: {LEVEL_VARIABLE} must be one of debug, info")
