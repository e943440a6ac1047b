"""What comes out of the engine. Plain data that crosses processes; importing this does not import torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

TARGET = "target"  # the source of a token that no drafter had put in the tree
SOURCES = (TARGET, "head", "model", "lookup", "prediction", "memory", "grammar")  # the built-in ones


class Logprobs(NamedTuple):
    """The model's own logprobs at one position, before penalties, bias, grammar and temperature."""

    logprob: float  # of the token that stands there
    top: list[tuple[int, float]]  # (token, logprob), best first


class LoraInfo(NamedTuple):
    """An adapter that an engine serves beside its model."""

    id: int  # from 1, since 0 is the model alone
    digest: str  # of its name and weights
    eos_tokens: frozenset[int]  # these two are from its generation config, over the model's
    sampling_defaults: dict[str, Any]


class TraceNode(NamedTuple):
    token: int
    parent: int  # an index into the same list; -1 for the root
    source: str
    path_prob: float  # the estimated chance that the walk gets here
    kept: bool


@dataclass
class Output:
    """One request's news from one step."""

    request_id: str
    tokens: list[int] = field(default_factory=list)  # an EOS or stop token is included, and is the last
    sources: list[str] = field(default_factory=list)  # for each token: who proposed it
    logprobs: list[Logprobs] = field(default_factory=list)  # for each token, if asked for
    prompt_logprobs: list[Logprobs] | None = None  # for prompt[1:], whole, in the request's first output
    finish: str | None = None  # stop, length or error
    error: str | None = None  # why this request alone failed
    cached_tokens: int = 0  # of the prompt
    running_s: float = 0.0  # since a step first took the request; the rest of the caller's wait was in a queue
    predicted_tokens: int = 0  # this step's tree nodes that the request's prediction proposed
    accepted_predictions: int = 0  # and how many of those were kept
    tree: list[TraceNode] | None = None  # if the request asked for a trace

    def extend(self, later: "Output") -> None:
        self.tokens += later.tokens
        self.sources += later.sources
        self.logprobs += later.logprobs
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = later.prompt_logprobs
        self.predicted_tokens += later.predicted_tokens
        self.accepted_predictions += later.accepted_predictions
        self.finish, self.error, self.tree = later.finish, later.error, later.tree
        self.cached_tokens, self.running_s = later.cached_tokens, later.running_s


@dataclass
class StepStats:
    running: int = 0  # after the step
    waiting: int = 0
    used_pages: int = 0  # held by requests; pages that only the prefix cache keeps count as free
    preempted: int = 0
    prompt_rows: int = 0
    transferred_tokens: int = 0  # of prompts, whose pages came from a prefill pool
    decoding: int = 0  # sequences that were past their prompt
    trees: int = 0  # those of them that had at least one drafted node
    tokens: int = 0  # gained by the decoding sequences
    drafted: list[tuple[str, int]] = field(default_factory=list)  # (source, depth from 1) of each verified node
    accepted: list[tuple[str, int]] = field(default_factory=list)  # the same for each kept node
    stage_s: dict[str, float] = field(default_factory=dict)  # plan, draft, forward, accept, commit
    plain_s: float = 0.0  # the estimated time for the same work with no drafts, to set against the sum of `stage_s`
    spare_compute: bool = False  # whether a small tree for each decoding sequence would have been cheap
    temperature: float = 0.0  # the highest of the decoding sequences'
    dropped: list[str] = field(default_factory=list)  # the names of drafters that failed since the last step


@dataclass
class Step:
    outputs: list[Output]
    stats: StepStats
