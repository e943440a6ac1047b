"""Turn one run's samples into percentiles, throughput, goodput and cost."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draftwood.evals.load.client import Sample
from draftwood.evals.results import Record


class Limits(NamedTuple):
    first_token_ms: float | None = None
    per_token_ms: float | None = None
    attainment: float = 0.99  # the share of requests that must meet both

    def met_by(self, request: Record) -> bool:
        return not request["error"] and all(
            limit is None or (request[name] or 0) <= limit
            for name, limit in (("first_token_ms", self.first_token_ms), ("per_token_ms", self.per_token_ms))
        )

    def share_met(self, level: Record) -> float:
        return sum(map(self.met_by, level["requests"])) / len(level["requests"])

    def hold_at(self, level: Record) -> bool:
        return self.share_met(level) >= self.attainment


def describe(sample: Sample, start_s: float) -> Record:
    """A step may bring several tokens in one frame, so the time per token is a request's mean, not a gap."""
    first_s = None if sample.error else sample.first_s
    decoded = first_s is not None and sample.output_tokens > 1
    return {
        "due_s": sample.due_s - start_s,
        "client_lag_ms": 1000 * (sample.sent_s - sample.due_s),
        "first_token_ms": None if first_s is None else 1000 * (first_s - sample.due_s),
        "per_token_ms": 1000 * (sample.last_s - (first_s or 0)) / (sample.output_tokens - 1) if decoded else None,
        "longest_gap_ms": 1000 * sample.longest_gap_s if decoded else None,
        "total_ms": None if sample.error else 1000 * (sample.end_s - sample.due_s),
        "prompt_tokens": sample.prompt_tokens,
        "cached_tokens": sample.cached_tokens,
        "output_tokens": sample.output_tokens,
        "error": sample.error,
    }


def percentiles(requests: Sequence[Record], name: str) -> Record:
    values = [request[name] for request in requests if request[name] is not None]
    return {f"p{rank}": float(np.percentile(values, rank)) if values else None for rank in (50, 99)}


def cost_per_million(hourly_price: float | None, tokens_per_s: float) -> float | None:
    return hourly_price / 3600 / tokens_per_s * 1e6 if hourly_price is not None and tokens_per_s else None


def summarize(samples: Sequence[Sample], limits: Limits, hourly_price: float | None = None) -> Record:
    """Failed requests take time, and earn no throughput."""
    start_s = min(sample.due_s for sample in samples)
    duration_s = max(sample.end_s for sample in samples) - start_s
    requests = [describe(sample, start_s) for sample in sorted(samples, key=lambda sample: sample.due_s)]
    done = [request for request in requests if not request["error"]]
    good = [request for request in done if limits.met_by(request)]
    inputs, cached, outputs = (sum(r[f"{kind}_tokens"] for r in done) for kind in ("prompt", "cached", "output"))
    times = ("first_token_ms", "per_token_ms", "longest_gap_ms", "total_ms", "client_lag_ms")
    return {
        "duration_s": duration_s,
        "sent": len(requests),
        "errors": dict(Counter(request["error"] for request in requests if request["error"])),
        "requests_per_s": len(done) / duration_s,
        "input_tokens_per_s": inputs / duration_s,
        "output_tokens_per_s": outputs / duration_s,
        "cached_share": cached / max(inputs, 1),
        "good_share": len(good) / len(requests),
        "good_requests_per_s": len(good) / duration_s,
        "good_tokens_per_s": sum(request["output_tokens"] for request in good) / duration_s,
        "cost_per_million_output_tokens": cost_per_million(hourly_price, outputs / duration_s),
        "cost_per_million_tokens": cost_per_million(hourly_price, (inputs + outputs) / duration_s),
        "has_usage": all(sample.has_usage for sample in samples if not sample.error),
        **{name: percentiles(requests, name) for name in times},
        "requests": requests,
    }
