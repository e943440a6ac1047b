"""What would make this server quicker: a better draft, once traffic has shown the present one to be poor, or int8."""

import json
import logging
import os
import shlex
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from draftwood.spec.config import BUILT_IN_DRAFTS, EngineConfig
from draftwood.spec.outputs import StepStats
from draftwood.spec.utils.sources import model_source

log = logging.getLogger(__name__)

POOR_SPEEDUP = 1.3
HOT_TEMPERATURE = 1.0  # above it, no draft guesses well
ROUND_TOKENS, ROUND_REQUESTS = 500, 3  # a round of traffic has at least so many of each
LEAST_ROUNDS, KEPT_ROUNDS = 2, 8
INT8_NOTE = (
    "--quantize int8 would shrink the weights from %d bits to 8, and on a CPU, reading them is most of a lone "
    "request's time. It changes answers slightly: SmolLM2-360M-Instruct kept its top token at 97.5%% of positions. "
    "--quantize none keeps them as they are, without this note."
)


class Advice(NamedTuple):
    text: str
    commands: list[str]


class Advisor(NamedTuple):
    """What the command line leaves to advise."""

    remedies: Mapping[str, Advice] = {}  # by `ModelInfo.remedy`
    suggests_int8: bool = False


def remedies(engine: EngineConfig, capture: Path | None, has_replicas: bool) -> dict[str, Advice]:
    """For each `ModelInfo.remedy`. The commands hold no flag of the front end's, so no key reaches a log or a page."""
    names = "model", "draft", "base_model", "tokenizer"
    engine = replace(engine, **{name: anywhere(getattr(engine, name)) for name in names})
    # `distill` has no flag for another base, and a head that is made for the base serves its adapters too.
    distill = ["draftwood", "distill", engine.base_model or model_source(engine), "--out", out := new_folder("draft")]
    traffic = str(capture.expanduser().absolute()) if capture else new_folder("traffic")
    new = [*distill, *(["--prompts", traffic] if capture else [])]
    adapt = [*distill, "--lora", "--init", engine.draft, "--prompts", traffic]
    serve_new = serve_command(replace(engine, draft=out))
    found = {
        "auto": ("This model has a draft of its own. Serve that", [serve_command(replace(engine, draft="auto"))]),
        "distill": ("Train a draft for this model, and serve it", [new, serve_new]),
        "adapt": (
            "Let the draft learn from your traffic, whose text is then kept on disk",
            [[*serve_command(engine), "--learn", new_folder("learned")]],
        ),
    }
    if capture:
        found["adapt"] = "Fit the draft to the captured traffic, and serve the result", [adapt, serve_new]
    elif has_replicas:  # they cannot learn
        text = "Keep some traffic on disk, then fit the draft to it, and serve the result"
        found["adapt"] = text, [[*serve_command(engine), "--capture", traffic], adapt, serve_new]
    return {
        name: Advice(f"{text}, adding your other server flags:", list(map(shlex.join, commands)))
        for name, (text, commands) in found.items()
    }


def serve_command(engine: EngineConfig) -> list[str]:
    words = ["draftwood", "serve", engine.model]
    for field in fields(engine):
        flag, value = f"--{field.name.replace('_', '-')}", getattr(engine, field.name)
        if field.name == "lora_modules":
            for module in value:
                words += [flag, json.dumps(asdict(module) | {"path": anywhere(module.path)}, ensure_ascii=False)]
        elif field.name != "model" and value and value != field.default:
            words += [flag] if value is True else [flag, str(value)]
    return words


def anywhere(source: Any) -> Any:
    """A hub name as it is, and a path so that it holds in any working directory."""
    local = source and source not in BUILT_IN_DRAFTS and os.path.exists(path := os.path.expanduser(source))
    return os.path.abspath(path) if local else source


def new_folder(stem: str) -> str:
    names = (f"./my-{stem}{f'-{number}' * (number > 1)}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


@dataclass
class Round:
    decoding_s: float = 0.0  # in every step that decoded
    requests: int = 0
    tokens: int = 0
    judged_s: float = 0.0  # in those where a good draft would have gained: no prompt, compute to spare, and not hot
    plain_s: float = 0.0  # for the same steps


class DraftWatch:
    """Judges one draft on the latest few thousand tokens, however long ago they were."""

    def __init__(self, remedy: Advice | None) -> None:
        self.advice: Advice | None = None
        self.remedy, self._logged = remedy, False
        self._open, self._rounds = Round(), deque[Round](maxlen=KEPT_ROUNDS)

    def on_step(self, stats: StepStats) -> None:
        if stats.dropped:  # that is the cause, and has been reported
            self.remedy = self.advice = None
        if stats.decoding:
            self._open.decoding_s += (seconds := sum(stats.stage_s.values()))
            self._open.tokens += stats.tokens
            if stats.spare_compute and not stats.prompt_rows and stats.temperature <= HOT_TEMPERATURE:
                self._open.judged_s += seconds
                self._open.plain_s += stats.plain_s

    def on_request(self) -> None:
        self._open.requests += 1
        if self._open.requests >= ROUND_REQUESTS and self._open.tokens >= ROUND_TOKENS:
            self._rounds.append(self._open)
            self._open, self.advice = Round(), self._judge()
            if self.advice and not self._logged:
                self._logged = True
                log.warning("%s", "\n    ".join([self.advice.text, *self.advice.commands]))

    def _judge(self) -> Advice | None:
        judged_s, plain_s = sum(each.judged_s for each in self._rounds), sum(each.plain_s for each in self._rounds)
        typical = 2 * judged_s > sum(each.decoding_s for each in self._rounds)
        if not (self.remedy and typical and len(self._rounds) >= LEAST_ROUNDS and plain_s < POOR_SPEEDUP * judged_s):
            return None
        finding = f"Drafts give a speed-up of only {plain_s / judged_s:.2f} here, with compute to spare."
        return self.remedy._replace(text=f"{finding} {self.remedy.text}")
