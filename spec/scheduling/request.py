"""What goes into the engine. Plain data that crosses processes; importing this does not import torch."""

from dataclasses import dataclass, field
from typing import Any

from draftwood.spec.errors import RequestError
from draftwood.spec.outputs import LoraInfo
from draftwood.spec.sampling.params import SamplingParams, ThinkingBudget

MAX_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str
    prompt: list[int]
    max_tokens: int  # counts `resumed`; 0 only scores the prompt; the context limit may end the answer sooner
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    ignore_eos: bool = False
    min_tokens: int = 0  # EOS and stop tokens cannot be drawn before this many tokens
    logprobs: int | None = None  # how many alternatives to report with each token's own logprob
    prompt_logprobs: int | None = None  # the same for the prompt, which then skips the prefix cache
    prompt_logprobs_start: int = 0  # only the tokens after this position are scored
    max_cached_tokens: int = 0  # of a scored prompt, which may come from the cache after all; no more than that start
    grammar: str | None = None  # an llguidance grammar
    grammar_prefix: str = ""  # the start of the answer, which the prompt ends with; the grammar goes on from it
    thinking_budget: ThinkingBudget | None = None
    prediction: list[int] = field(default_factory=list)  # tokens that the caller expects back
    resumed: list[int] = field(default_factory=list)  # output already delivered; the answer carries on after it
    priority: int = 0  # lower goes sooner
    cache_salt: str | None = None  # prefixes are shared only under the same salt
    trace: bool = False  # report each step's tree
    lora: str | None = None  # the name of one of the engine's adapters


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What a front end needs to know about a loaded engine."""

    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]  # from the generation config: fields of `SamplingParams`, and `max_tokens`
    kv_pages: int
    page_tokens: int
    backend: str
    draft: str  # which drafters run, in words
    remedy: str | None = None  # for a draft that proves poor: auto, adapt or distill
    weight_bits: int | None = None  # 16 or 32, where int8 weights would be quicker
    prefix_generation: int = 0  # requests never find the prefixes that an earlier generation cached
    loras: dict[str, LoraInfo] = field(default_factory=dict)  # by name

    def check(self, request: Request) -> None:
        """Raise `RequestError` unless the engine can serve this request."""
        if request.lora is not None and request.lora not in self.loras:
            raise RequestError("That adapter does not exist.", "model", "model_not_found")
        if not request.prompt:
            raise RequestError("prompt must hold at least one token", "prompt")
        if len(request.prompt) + min(request.max_tokens, 1) > self.max_model_len:
            raise RequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, "
                f"and the prompt has {len(request.prompt)}, which leaves no room for an answer.",
                "prompt",
                "context_length_exceeded",
            )
        if request.max_tokens < 0:
            raise RequestError("max_tokens must not be negative", "max_tokens")
        token_fields = {
            "prompt": request.prompt + request.resumed,
            "prediction": request.prediction,
            "logit_bias": list(request.sampling.logit_bias),
            "bad_words": [token for word in request.sampling.bad_words for token in word],
            "thinking_token_budget": list(request.thinking_budget.closing) if request.thinking_budget else [],
            "stop_token_ids": list(request.stop_tokens),
        }
        for name, tokens in token_fields.items():
            if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
                raise RequestError(f"{name} holds a token id outside 0 to {self.vocab_size - 1}", name)
        for name in ("logprobs", "prompt_logprobs"):
            if not 0 <= (getattr(request, name) or 0) <= MAX_LOGPROBS:
                raise RequestError(f"{name} must be between 0 and {MAX_LOGPROBS}", name)
