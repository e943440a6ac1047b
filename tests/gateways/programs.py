"""Starts other people's programs with the shipped configs, cut off from everything but the test's own servers."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.models import SMALL
from tests.server.running import serve, wait_until

CONFIGS = Path(__file__).parents[2] / "configs" / "gateways"
KEY = "test-key"
QUESTION = {"model": "smol", "messages": [{"role": "user", "content": "Name three rivers."}], "temperature": 0}
QUESTION["max_tokens"] = 12
ENVIRONMENT = {
    "DRAFTWOOD_API_KEY": KEY,
    "OPENAI_API_KEY": KEY,
    "LITELLM_MASTER_KEY": "sk-gateway-test-0123456789abcdef",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without these, LiteLLM fetches each list from GitHub when it starts.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}


def draftwood():
    flags = "--served-model-name smol --dtype float32 --draft lookup --max-model-len 512"
    return serve(SMALL, *flags.split(), key=KEY)


def program(name: str) -> str:
    venv = Path(os.environ["GATEWAYS_VENV"]).absolute()
    folders = [str(venv / "bin"), str(venv / "node_modules" / ".bin"), os.environ["PATH"], "/usr/sbin"]
    path = shutil.which(name, path=os.pathsep.join(folders))
    assert path, f"{name} is not installed; docs/gateways.md lists what these tests need"
    return path


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def shipped_config(name: str, folder: Path, addresses: dict[int, str]) -> Path:
    """A copy that differs only in its ports and key."""
    text = (CONFIGS / name).read_text().replace("YOUR_API_KEY", KEY)
    for port, address in addresses.items():
        text = text.replace(f"127.0.0.1:{port}", address.removeprefix("http://"))
    (folder / name).write_text(text)
    return folder / name


def _options(folder: Path) -> dict:
    environment = os.environ | ENVIRONMENT | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    return {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL}


def run(folder: Path, name: str, *arguments) -> None:
    subprocess.run([program(name), *map(str, arguments)], check=True, timeout=900, **_options(folder))


@contextmanager
def daemon(folder: Path, ready_url: str, name: str, *arguments):
    process = subprocess.Popen([program(name), *map(str, arguments)], **_options(folder))
    try:
        wait_until(lambda: process.poll() is not None or _answers(ready_url))
        assert process.poll() is None, f"{name} ended at start-up"
        yield
    finally:
        process.terminate()
        process.wait(60)


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=60).is_success
    except httpx.TransportError:
        return False


def plain_and_streamed(client) -> list[str]:
    """QUESTION's answer, asked for both ways."""
    chunks = client.chat.completions.create(**QUESTION, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    return [client.chat.completions.create(**QUESTION).choices[0].message.content, streamed]
