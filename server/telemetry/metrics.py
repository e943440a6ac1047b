"""Prometheus metrics under vLLM's names, which gateways and dashboards already know.

A step only adds to plain numbers, and a scrape only reads them, so neither waits for the other.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from draftwood.server.protocol.choice import Choice, ChoiceOutput, Usage
from draftwood.server.telemetry.lora_metrics import LoraMetrics
from draftwood.spec.outputs import StepStats
from draftwood.spec.scheduling.request import ModelInfo

BUCKETS_S = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
BUCKETS_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
TIMINGS = {  # histograms, by field of `Timings`
    "queue_s": ("request_queue_time_seconds", "From admission to the first step that works on it."),
    "prefill_s": ("request_prefill_time_seconds", "From the first step to the first token."),
    "decode_s": ("request_decode_time_seconds", "From the first token to the last."),
    "first_token_s": ("time_to_first_token_seconds", "From arrival to the first token."),
    "token_s": ("request_time_per_output_token_seconds", "A request's mean time for each later token."),
    "total_s": ("e2e_request_latency_seconds", "From arrival to the last byte."),
}
HISTOGRAMS = dict(TIMINGS.values()) | {
    "inter_token_latency_seconds": "Between two outputs of a choice. An output is one step's tokens.",
    "request_prompt_tokens": "A choice's prompt.",
    "request_generation_tokens": "A choice's completion.",
    "request_max_num_generation_tokens": "The longest of a request's completions.",
    "iteration_tokens_total": "Prompt tokens computed and tokens gained, in one step.",
}
COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "generation_tokens": "Tokens delivered.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found there.",
    "num_preemptions": "Times that a request gave up its pages.",
    "spec_decode_num_drafts": "Trees verified.",
    "spec_decode_num_draft_tokens": "Drafted tokens verified.",
    "spec_decode_num_accepted_tokens": "Drafted tokens kept, without the target's own.",
}


@dataclass(frozen=True)
class Timings:
    usage: Usage
    total_s: float
    prepare_s: float  # reading, templating and tokenizing
    queue_s: float
    first_token_s: float | None = None  # from arrival
    decode_s: float = 0.0
    token_s: float | None = None

    @property
    def prefill_s(self) -> float:
        return max(0.0, (self.first_token_s or 0.0) - self.prepare_s - self.queue_s)


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_used: float = 0.0  # from 0 to 1


class Metrics:
    def __init__(self, model: str, count_admitted: Callable[[], int]) -> None:
        disable_created_metrics()  # some scrapers sum every series whose name contains the one they want
        self.responses: Counter[int] = Counter()  # by status
        self.draft_swaps = self.learning_problems = 0
        self.learning: Callable[[], dict[str, Any]] | None = None  # with --learn, gives learning's report
        self.loras: LoraMetrics | None = None  # with --lora-modules
        self._model, self._count_admitted = model, count_admitted
        self._info: ModelInfo | None = None
        self._starts = self._transferred = 0
        self._last = StepStats()
        self._totals = dict.fromkeys(COUNTERS, 0)
        self._accepted: Counter[tuple[str, int]] = Counter()
        self._stage_s: dict[str, float] = {}
        self._plain_s = 0.0
        self._dropped: Counter[str] = Counter()
        self._finishes = Counter(stop=0, length=0)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._histograms = {name: self._histogram(name, text) for name, text in HISTOGRAMS.items()}
        self._last_output_s = WeakKeyDictionary[Choice, float]()

    def on_ready(self, info: ModelInfo) -> None:
        self._info = info
        self._starts += 1

    def on_step(self, stats: StepStats) -> None:
        self._last, totals = stats, self._totals
        totals["num_preemptions"] += stats.preempted
        totals["spec_decode_num_drafts"] += stats.trees
        totals["spec_decode_num_draft_tokens"] += len(stats.drafted)
        totals["spec_decode_num_accepted_tokens"] += len(stats.accepted)
        self._transferred += stats.transferred_tokens
        self._accepted.update(stats.accepted)
        self._dropped.update(stats.dropped)
        self._plain_s += stats.plain_s
        if tokens := stats.prompt_rows + stats.tokens:
            self._histograms["iteration_tokens_total"].observe(tokens)
        for stage, seconds in stats.stage_s.items():
            self._stage_s[stage] = self._stage_s.get(stage, 0.0) + seconds

    def count_tokens(self, choice: Choice, output: ChoiceOutput) -> None:
        self._totals["generation_tokens"] += len(output.tokens)
        now_s = time.monotonic()
        if (last_s := self._last_output_s.get(choice)) is not None:
            self._histograms["inter_token_latency_seconds"].observe(now_s - last_s)
        self._last_output_s[choice] = now_s
        if output.first and not choice.shares_prompt:
            self._totals["prompt_tokens"] += len(choice.request.prompt)
            self._totals["prefix_cache_queries"] += len(choice.request.prompt)
            self._totals["prefix_cache_hits"] += choice.cached_tokens
        if output.finish:
            self._finishes[output.finish] += 1
        if self.loras:
            self.loras.count_tokens(choice, output)

    def on_request(self, timings: Timings, choices: list[Choice]) -> None:
        for field, (name, _) in TIMINGS.items():
            if (seconds := getattr(timings, field)) is not None:
                self._histograms[name].observe(seconds)
        for choice in choices:
            self._histograms["request_prompt_tokens"].observe(len(choice.request.prompt))
            self._histograms["request_generation_tokens"].observe(len(choice.tokens))
        self._histograms["request_max_num_generation_tokens"].observe(max(len(choice.tokens) for choice in choices))

    def load(self) -> Load:
        last, info = self._last, self._info
        # The engine reports only between steps, and a router must see at once what it has just sent.
        waiting = max(last.waiting, self._count_admitted() - last.running)
        return Load(last.running, waiting, last.used_pages / info.kv_pages if info else 0.0)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        load, info = self.load(), self._info
        yield self._gauge("vllm:num_requests_running", "Requests in the batch.", load.running)
        yield self._gauge("vllm:num_requests_waiting", "Requests in the queue.", load.waiting)
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of KV pages that requests hold, 0 to 1.", load.kv_used)
        if info:
            labels = {"block_size": str(info.page_tokens), "num_gpu_blocks": str(info.kv_pages)}
            yield self._gauge("vllm:cache_config_info", "The KV pool.", 1, **labels)
        for name, text in COUNTERS.items():
            yield self._counter(f"vllm:{name}", text, self._totals[name])
        by_position, by_source = Counter({0: 0}), Counter[str]()
        for (source, depth), count in self._accepted.items():
            by_position[depth - 1] += count
            by_source[source] += count
        yield self._split("vllm:spec_decode_num_accepted_tokens_per_pos", "By depth, from 0.", "position", by_position)
        yield self._split("vllm:request_success", "Choices finished.", "finished_reason", self._finishes)
        yield self._split("draftwood:accepted_tokens", "Drafted tokens kept.", "source", by_source)
        yield self._split("draftwood:stage_seconds", "The engine's time.", "stage", self._stage_s)
        yield self._counter("draftwood:plain_seconds", "Its estimate for the same work with no drafts.", self._plain_s)
        speedup = self._plain_s / engine_s if (engine_s := sum(self._stage_s.values())) and self._plain_s else 1.0
        yield self._gauge("draftwood:estimated_speedup", "Plain seconds over stage seconds, since the start.", speedup)
        yield self._split("draftwood:dropped_drafters", "Drafters that failed.", "drafter", self._dropped)
        yield self._split("draftwood:responses", "Requests, but for health and metrics.", "status", self.responses)
        yield self._counter("draftwood:transferred_tokens", "Prompt tokens from a prefill pool.", self._transferred)
        yield self._counter("draftwood:engine_restarts", "Engines started after a death.", max(0, self._starts - 1))
        yield self._counter("draftwood:draft_swaps", "Drafts installed since the start.", self.draft_swaps)
        if self.loras:
            yield from self.loras.collect()
        if self.learning:
            yield from self._collect_learning(self.learning())

    def _collect_learning(self, report: dict[str, Any]) -> Iterator[Metric]:
        yield self._gauge("draftwood:learning_version", "That is serving; 0 is the first draft.", report["version"])
        yield self._gauge("draftwood:learning_state", "What the learner is doing.", 1, state=report["state"])
        yield self._gauge("draftwood:learning_requests", "Kept in the buffer.", report["requests"])
        yield self._counter("draftwood:learning_rounds", "Finished, with or without a new version.", report["rounds"])
        yield self._counter("draftwood:learning_problems", "Failures and damaged files.", self.learning_problems)
        text = "A version's tokens per step on held-out requests, over those of the draft before it."
        gains = GaugeMetricFamily("draftwood:learning_gain", text, labels=["model_name", "version"])
        for row in report["versions"]:
            gains.add_metric([self._model, str(row["version"])], row["gain"])
        yield gains

    def _histogram(self, name: str, text: str) -> Histogram:
        buckets = BUCKETS_S if name.endswith("_seconds") else BUCKETS_TOKENS
        family = Histogram(f"vllm:{name}", text, ["model_name"], buckets=buckets, registry=self._registry)
        return family.labels(self._model)

    def _gauge(self, name: str, text: str, value: float, **labels: str) -> Metric:
        family = GaugeMetricFamily(name, text, labels=["model_name", *labels])
        family.add_metric([self._model, *labels.values()], value)
        return family

    def _counter(self, name: str, text: str, value: float) -> Metric:
        family = CounterMetricFamily(name, text, labels=["model_name"])
        family.add_metric([self._model], value)
        return family

    def _split(self, name: str, text: str, label: str, values: Mapping[Any, float]) -> Metric:
        family = CounterMetricFamily(name, text, labels=["model_name", label])
        for key, value in sorted(values.items()):
            family.add_metric([self._model, str(key)], value)
        return family
