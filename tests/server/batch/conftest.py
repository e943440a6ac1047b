"""The real command in the test's process, over an engine that repeats each prompt."""

import asyncio
import json
import pickle
from contextlib import nullcontext

import pytest

from draftwood.cli import main
from draftwood.commands import run_batch, serve
from draftwood.spec.outputs import Output, StepStats
from draftwood.spec.text.tokenizer import Tokenizer
from tests.server.protocol.in_process import processor_for
from tests.server.tools.families import tokenizer_for

TEMPLATE = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{{ '|' if not loop.last }}{% endfor %}"


class Echo:
    """A `Backend`. It answers the newest request first, so results finish out of order."""

    ready = True

    def __init__(self, info, on_answer):
        self.info, self.on_answer, self.open, self.asked, self.most_open = info, on_answer, {}, [], 0

    async def run(self, on_ready, on_step):
        on_ready(self.info)
        while True:
            await asyncio.sleep(0.002)
            on_step(StepStats())
            while self.open:
                request, deliver = self.open.popitem()[1]
                tokens = request.prompt[: request.max_tokens]
                self.on_answer(self)
                deliver(Output(request.id, tokens=tokens, sources=["target"] * len(tokens), finish="length"))

    def submit(self, request, deliver):
        self.asked.append(request)
        self.open[request.id] = request, deliver
        self.most_open = max(self.most_open, len(self.open))

    def abort(self, request_id):
        self.open.pop(request_id, None)


class Batch:
    def __init__(self, folder, capsys):
        self.input, self.output, self.model = folder / "in.jsonl", folder / "out.jsonl", folder / "model"
        self.model.mkdir()
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            (self.model / name).write_text("{}")
        self.on_answer, self._capsys = lambda engine: None, capsys

    def write(self, *rows):
        self.input.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))

    def run(self, *flags):
        """Returns the exit status. `engine` is None if none was started."""
        self.engine = None
        words = [self.model, "--served-model-name", "m", "-i", self.input, "-o", self.output, *flags]
        status = main(["run-batch", *map(str, words)])
        self.complaint = self._capsys.readouterr().err
        return status

    def refuses(self, *flags):
        """The one line of a run that changed nothing."""
        before = self.output.read_bytes() if self.output.exists() else None
        assert self.run(*flags) == 1 and self.engine is None
        assert (self.output.read_bytes() if self.output.exists() else None) == before
        [line] = self.complaint.splitlines()
        return line

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def texts(self):
        """Each row's id, with its answer or its error's code."""
        return [(row["custom_id"], text_of(row)) for row in self.results()]


def text_of(row):
    if row["error"]:
        return row["error"]["code"]
    choice = row["response"]["body"]["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


@pytest.fixture(scope="session")
def echo_processor():
    hf = tokenizer_for("hermes")
    hf.chat_template = TEMPLATE
    return processor_for(Tokenizer(hf))


@pytest.fixture
def batch(tmp_path, capsys, monkeypatch, echo_processor):
    def backend(*_):
        batch.engine = Echo(echo_processor.info, batch.on_answer)
        return batch.engine

    batch = Batch(tmp_path, capsys)
    monkeypatch.setattr(run_batch, "head_start", lambda *_, **__: nullcontext())
    monkeypatch.setattr(serve, "choose_backend", backend)
    monkeypatch.setattr(serve, "pickled_tokenizer", lambda *_: pickle.dumps(echo_processor.tokenizer))
    monkeypatch.setattr("gc.freeze", lambda: None)
    return batch
