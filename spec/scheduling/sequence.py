"""A request while the engine holds it."""

import hashlib
import time

from draftwood.spec.outputs import Logprobs, Output
from draftwood.spec.sampling.grammar import Grammar
from draftwood.spec.sampling.sampler import Sampler
from draftwood.spec.sampling.thinking import Reasoning
from draftwood.spec.scheduling.request import ModelInfo, Request


class Sequence:
    """`computed <= len(tokens) <= max_length`. The tokens from `computed` on have no keys in the cache yet."""

    def __init__(
        self, request: Request, info: ModelInfo, grammar: Grammar | None = None, reasoning: Reasoning | None = None
    ) -> None:
        self.request = request
        self.tokens = request.prompt + request.resumed
        self.max_length = min(len(request.prompt) + request.max_tokens, info.max_model_len)
        self.end_tokens = request.stop_tokens if request.ignore_eos else request.stop_tokens | info.eos_tokens
        # Once a grammar is complete it allows only EOS, so that cannot be ignored.
        self.end_tokens |= info.eos_tokens if grammar else frozenset()
        self.sampler = Sampler(
            request.sampling, request.prompt, self.end_tokens, request.min_tokens, grammar, reasoning
        )
        for token in request.resumed:
            self.sampler.advance(token)
        self.lora_id, weights = info.loras[request.lora][:2] if request.lora else (0, None)
        # Nothing is shared between sequences unless this is the same.
        self.scope = hashlib.blake2b(ascii((request.cache_salt, weights)).encode(), digest_size=16).digest()
        self.root_key = self.scope + b"%d" % info.prefix_generation  # what its page keys grow from
        self.computed = 0
        self.ended = False  # it has finished or been aborted, though a step in flight may still hold it
        self.pages: list[int] = []
        self.state_slot = 0  # while it has pages, where recurrent layers keep its state
        self.page_keys: list[bytes] = []  # names of the whole pages of `tokens`, as far as they have been needed
        self.prompt_logprobs: list[Logprobs] = []
        self.scores_prompt = request.prompt_logprobs is not None and not request.resumed
        self.cached_tokens = 0
        self.arrived_s = time.monotonic()
        self.started_s: float | None = None  # when a step first took it

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and len(self.tokens) > len(self.request.prompt)

    @property
    def wanted(self) -> int:
        """How many more tokens the answer may have."""
        return self.max_length - len(self.tokens)

    def new_output(self) -> Output:
        running_s = 0.0 if self.started_s is None else time.monotonic() - self.started_s
        return Output(self.request.id, cached_tokens=self.cached_tokens, running_s=running_s)

    def append(self, token: int) -> str | None:
        """Every token of an answer passes through here. Returns why the answer ends with it, if it does."""
        self.tokens.append(token)
        self.sampler.advance(token)
        finish = "stop" if token in self.end_tokens else "length" if self.wanted <= 0 else None
        self.ended |= finish is not None
        return finish
