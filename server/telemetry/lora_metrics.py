"""Each adapter's share of the work, and vLLM's gauge by which gateways route to adapters."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from draftwood.server.protocol.choice import Choice, ChoiceOutput
from draftwood.spec.outputs import TARGET

COUNTERS = {
    "requests": "Choices finished.",
    "prompt_tokens": "Tokens of prompts.",
    "generation_tokens": "Tokens delivered.",
    "accepted_tokens": "Those of them that were drafted.",
}


class LoraMetrics:
    def __init__(
        self, model: str, names: Sequence[str], max_loras: int, unfinished: Callable[[], list[Choice]]
    ) -> None:
        self._model, self._max_loras, self._unfinished = model, max_loras, unfinished
        self._totals = {name: Counter[str]() for name in names}

    def count_tokens(self, choice: Choice, output: ChoiceOutput) -> None:
        if choice.request.lora:
            self._totals[choice.request.lora].update(
                requests=int(bool(output.finish)),
                prompt_tokens=len(choice.request.prompt) if output.first and not choice.shares_prompt else 0,
                generation_tokens=len(output.tokens),
                accepted_tokens=sum(source != TARGET for source in output.sources),
            )

    def collect(self) -> Iterator[Metric]:
        """A request counts as waiting until its first token. The gauge's value is the time, as in vLLM."""
        choices, labels = self._unfinished(), ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        names = (
            {own.request.lora or "" for own in choices if bool(own.total) == runs} - {""} for runs in (True, False)
        )
        gauge = GaugeMetricFamily("vllm:lora_requests_info", "The adapters that requests use now.", labels=labels)
        gauge.add_metric([str(self._max_loras), *(",".join(sorted(each)) for each in names)], time.time())
        yield gauge
        for name, text in COUNTERS.items():
            family = CounterMetricFamily(f"draftwood:lora_{name}", text, labels=["model_name", "lora_name"])
            for lora, totals in self._totals.items():
                family.add_metric([self._model, lora], totals[name])
            yield family
