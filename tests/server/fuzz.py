"""schemathesis against the real engine. It takes minutes, so only `make fuzz` runs it."""

import os
import subprocess

import pytest

SCHEMATHESIS = os.environ.get("SCHEMATHESIS", "schemathesis")
OPTIONS = ["--checks", "not_a_server_error", "--max-examples", os.environ.get("FUZZ_EXAMPLES", "100"), "--seed", "0"]
OPTIONS += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all", "--request-timeout", "300"]


def fuzz(server, folder, *arguments):
    subprocess.run([SCHEMATHESIS, "run", *arguments, *OPTIONS], cwd=folder, check=True)
    assert server.metric("draftwood:engine_restarts_total") == 0
    assert "Traceback" not in server.log()


def test_our_own_document_gives_no_5xx(tiny, tmp_path):
    fuzz(tiny, tmp_path, f"{tiny.url}/openapi.json")
    assert tiny.metric("vllm:request_success_total") > 50  # it got past validation


@pytest.mark.skipif("OPENAI_OPENAPI" not in os.environ, reason="set OPENAI_OPENAPI to OpenAI's OpenAPI file")
def test_openais_document_gives_no_5xx(tiny, tmp_path):
    routes = [f"--include-name=POST {path}" for path in ("/chat/completions", "/completions")]
    fuzz(tiny, tmp_path, os.path.abspath(os.environ["OPENAI_OPENAPI"]), "--url", f"{tiny.url}/v1", *routes)
