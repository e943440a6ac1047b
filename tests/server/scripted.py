"""A stand-in for the engine that says what a test tells it to, behind the real front end and process.

It gives what no model can: any text, cut into steps of any size, and a death on cue. It also starts without torch.
The request's `prediction` is the script, `top_k` the tokens a step, `priority` the pause between its steps in
milliseconds, and `cache_salt` a fault to act out.
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from draftwood.spec.errors import RequestError, UserError
from draftwood.spec.outputs import Logprobs, Output, Step, StepStats, TraceNode
from draftwood.spec.scheduling.request import ModelInfo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is used
COMMAND = [sys.executable, "-c", "from tests.server.scripted import main; main()"]
EOS, VOCAB_SIZE, MAX_MODEL_LEN = 2, 49152, 8192
DEFAULT_SCRIPT = [19556, 665, 30]  # "Hello there."
GATE_VARIABLE = "SCRIPTED_GATE"  # names a file: loading waits while it says "wait", and fails if it says "fail"


def say(text, step=3, pause_ms=0, **options):
    """The options that make the engine answer `text`."""
    return {"prediction": {"type": "content", "content": text}, "top_k": step, "priority": pause_ms, **options}


class ScriptedEngine:
    grammars = SimpleNamespace(
        compile=lambda grammar, prefix: None, prepare=lambda: None
    )  # a script follows no grammar

    def __init__(self, config):
        gate = Path(os.environ.get(GATE_VARIABLE, os.devnull))
        while (order := gate.read_text()) == "wait":
            time.sleep(0.02)
        if order == "fail":
            raise UserError("the weights are gone")
        self.info = ModelInfo(
            vocab_size=VOCAB_SIZE,
            max_model_len=MAX_MODEL_LEN,
            eos_tokens=frozenset({EOS}),
            sampling_defaults={},
            kv_pages=100,
            page_tokens=16,
            backend="scripted",
            draft="none",
        )
        self.max_num_seqs, self.requests = config.max_num_seqs, {}

    @property
    def idle(self):
        return not self.requests

    def add(self, request):
        if request.cache_salt == "refuse":
            raise RequestError("the engine will not have this cache_salt", "cache_salt")
        self.requests[request.id] = request, len(request.resumed)

    def abort(self, request_id):
        self.requests.pop(request_id, None)

    def step(self):
        batch = list(self.requests.values())[: self.max_num_seqs]
        time.sleep(max([0, *(request.priority for request, _ in batch)]) / 1000)
        outputs = [self.advance(request, done) for request, done in batch]
        running = min(len(self.requests), self.max_num_seqs)
        kept = [(source, depth) for output in outputs for depth, source in enumerate(output.sources[:-1], 1)]
        stats = StepStats(running=running, waiting=len(self.requests) - running, used_pages=running)
        stats.trees, stats.drafted, stats.accepted = len(outputs), [*kept, ("lookup", 1)], kept
        return Step(outputs, stats)

    def advance(self, request, done):
        if request.cache_salt == "poison" and done:
            os._exit(9)
        if request.cache_salt == "hang" and done and not request.resumed:
            time.sleep(3600)
        script, output = [*(request.prediction or DEFAULT_SCRIPT), EOS], Output(request.id)
        limit = min(request.max_tokens, MAX_MODEL_LEN - len(request.prompt))
        for position in range(done, min(done + (request.sampling.top_k or 3), limit)):
            output.tokens.append(token := script[position % len(script)])
            if token in request.stop_tokens or (token == EOS and not request.ignore_eos):
                output.finish = "stop"
                break
        if not output.finish and done + len(output.tokens) >= limit:
            output.finish = "length"
        if request.cache_salt == "fail" and done:
            output = Output(request.id, finish="error", error="the logits were not finite")
        output.sources = [*["prediction"] * (len(output.tokens) - 1), "target"][: len(output.tokens)]
        if request.logprobs is not None:
            output.logprobs = [Logprobs(-0.5, [(token, -0.5), (0, -float("inf"))]) for token in output.tokens]
        if request.prompt_logprobs is not None and not done:
            output.prompt_logprobs = [Logprobs(-2.0, [(0, -1.0)]) for _ in request.prompt[1:]]
        if request.trace:
            output.tree = [TraceNode(request.prompt[-1], -1, "target", 1.0, True)]
        self.requests[request.id] = request, done + len(output.tokens)
        if output.finish:
            del self.requests[request.id]
        return output


def main():
    from draftwood import cli
    from draftwood.commands import serve
    from draftwood.server.engine_client import supervisor
    from draftwood.server.protocol import limits

    serve.load_engine, serve.SLOW_IMPORTS = ScriptedEngine, ()
    limits.CLIENT_STALL_S = float(os.environ.get("SCRIPTED_STALL_S", limits.CLIENT_STALL_S))
    supervisor.RESTART_WAITS_S = (0, 0)
    sys.exit(cli.main())
