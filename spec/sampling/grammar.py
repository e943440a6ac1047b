"""Constraining output with llguidance."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from draftwood.spec.errors import RequestError
from draftwood.spec.models.checkpoint import Checkpoint


class Grammar:
    """One request's place in its grammar. It advances only along the kept path, so drafts cannot escape it."""

    def __init__(self, matcher: Any) -> None:
        self.matcher = matcher
        self.check()

    def allowed(self) -> Tensor:
        """[vocabulary] of bool."""
        mask = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)
        self.check()
        return mask != 0

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)

    def check(self) -> None:
        if self.matcher.is_error():  # llguidance's own message may quote the output
            raise RequestError("the grammar is invalid, or too complex to follow", "response_format")


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @cached_property
    def tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        from draftwood.spec.text.tokenizer import Tokenizer

        hf = Tokenizer.load(self.checkpoint.tokenizer_folder).hf
        size = max(self.checkpoint.architecture.vocab_size, len(hf))
        return from_tokenizer(hf, size, sorted(self.checkpoint.eos_tokens) or None)

    def prepare(self) -> None:
        """Take the second that the first grammar would otherwise cost every running stream."""
        with suppress(ValueError):  # a tokenizer that llguidance cannot read fails only the requests that need it
            _ = self.tokenizer

    def start(self, grammar: str) -> Grammar:
        from llguidance import LLMatcher

        try:
            tokenizer = self.tokenizer
        except ValueError as error:
            raise RequestError(f"this model's tokenizer cannot follow a grammar: {error}", "response_format") from None
        return Grammar(LLMatcher(tokenizer, grammar, log_level=0))
