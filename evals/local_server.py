"""A `draftwood serve` of a benchmark's own, on loopback."""

import json
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from os import environ
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

from draftwood.evals.load.client import Endpoint, Job, Sample
from draftwood.evals.load.clients import run_jobs
from draftwood.server.engine_client import worker
from draftwood.server.settings import KEY_VARIABLE
from draftwood.spec.errors import UserError

MODEL_NAME = "measured"
POLL_S = 0.05
DIRECT = build_opener(ProxyHandler({}))


class LocalServer:
    def __init__(self, pid: int, url: str, key: str, log: Path) -> None:
        self._process, self._url, self._key, self._log = psutil.Process(pid), url, key, log
        self.peak_bytes = 0

    def send(self, jobs: Sequence[Job], clients: int, **fields: object) -> list[Sample]:
        """Send the jobs with greedy sampling. Raises `UserError` if any fails."""
        endpoint = Endpoint(f"{self._url}/v1", MODEL_NAME, api_key=self._key, extra_body={"temperature": 0, **fields})
        samples = run_jobs(endpoint, jobs, clients)
        if failed := next((sample for sample in samples if sample.error), None):
            raise UserError(f"a request failed: {failed.error} {failed.detail}")
        return samples

    def answer(self, job: Job, **fields: object) -> str:
        """The text of a greedy answer."""
        return self.choice(job, **fields)["message"]["content"] or ""

    def choice(self, job: Job, **fields: object) -> dict[str, Any]:
        body = {"messages": job.messages, "max_tokens": job.max_tokens, "temperature": 0, **fields}
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        with DIRECT.open(Request(f"{self._url}/v1/chat/completions", json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)["choices"][0]

    def metric(self, name: str, **labels: str) -> float:
        with DIRECT.open(f"{self._url}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def decoded(self) -> tuple[float, float]:
        """The tokens and the steps of all answers so far. A first token comes with its prompt, and is left out."""
        tokens = self.metric("vllm:generation_tokens_total") - self.metric("vllm:request_success_total")
        return tokens, tokens - self.metric("vllm:spec_decode_num_accepted_tokens_total")

    def engine_processes(self) -> list[psutil.Process]:
        """The engine's own, and then its stages or ranks on this machine."""
        return family(next(child for child in self._process.children() if worker.__name__ in child.cmdline()))

    def restart_engine(self) -> None:
        """Kill the engine's process, and wait for the next one."""
        restarts = self._log.read_text().count("the engine is back")
        self.engine_processes()[0].kill()
        while self._log.read_text().count("the engine is back") == restarts:
            if self._process.status() == psutil.STATUS_ZOMBIE:
                raise UserError(f"the engine did not restart:\n{self._log.read_text().strip()}")
            time.sleep(POLL_S)

    def learning_log(self) -> list[str]:
        return re.findall(r"learning: (.*)", self._log.read_text())

    def note_memory(self) -> None:
        """Update `peak_bytes`, over all its processes. A shared page is split among those that map it."""
        with suppress(psutil.NoSuchProcess):
            self.peak_bytes = max(self.peak_bytes, sum(each.memory_full_info().pss for each in family(self._process)))

    def cpu_s(self) -> float:
        """The processor time of all its processes, those that have ended included."""
        return sum(sum(each.cpu_times()[:4]) for each in family(self._process))

    def stopped(self) -> AbstractContextManager[None]:
        return stopped(self._process)


def family(parent: psutil.Process) -> list[psutil.Process]:
    return [parent, *parent.children(recursive=True)]


@contextmanager
def stopped(parent: psutil.Process) -> Iterator[None]:
    """Suspend its processes for the block. One that it had already stopped is not resumed afterwards."""
    suspended = []
    try:
        for process in family(parent):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_STOPPED:
                    process.suspend()
                    suspended.append(process)
        yield
    finally:
        for process in reversed(suspended):
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def local_server(flags: Sequence[str]) -> Iterator[LocalServer]:
    command = [sys.executable, "-m", "draftwood", "serve", *flags, "--port", "0", "--served-model-name", MODEL_NAME]
    command += ["--log-level", "info"]  # the log says where it listens
    key = secrets.token_hex()
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environ | {KEY_VARIABLE: key}) as process,
    ):
        try:
            log = Path(file.name)
            while not (found := re.search(r"listening on (\S+)", log.read_text())):
                if process.poll() is not None:
                    raise UserError(f"the server did not start:\n{log.read_text().strip()}")
                time.sleep(POLL_S)
            yield LocalServer(process.pid, found[1], key, log)
        finally:
            process.terminate()
