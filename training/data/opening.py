"""The chat template's opening, computed once for all prompts. SmolLM3's is longer than most questions."""

from dataclasses import replace

import torch
from torch import Tensor

from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels.batch import PAGE_TOKENS

SALT = "opening"


class SharedOpening:
    """A cached prefix is not computed, so it yields no hidden states. Requests may share only what is kept here."""

    def __init__(self, tokens: list[int], width: int) -> None:
        self.tokens = tokens[: len(tokens) // PAGE_TOKENS * PAGE_TOKENS]
        self.features = torch.zeros(len(self.tokens), width, dtype=torch.bfloat16)
        self._next_pages: set[tuple[int, ...]] = set()

    def admit(self, request: Request) -> Request:
        """The request under the shared salt, unless it could then find more than the opening in the cache."""
        length = len(self.tokens)
        page = tuple(request.prompt[length : length + PAGE_TOKENS])
        if not (length and request.cache_salt) or list(request.prompt[:length]) != self.tokens:
            return request
        if len(page) < PAGE_TOKENS or page in self._next_pages:
            return request
        self._next_pages.add(page)
        return replace(request, cache_salt=SALT)

    def exchange(self, request: Request, buffer: Tensor, start: int, end: int) -> None:
        """Given that these rows of its buffer were just computed, keep the opening's and fill in those before."""
        if request.cache_salt == SALT and start <= (length := len(self.tokens)):
            self.features[start : min(end, length)] = buffer[start : min(end, length)]
            buffer[:start] = self.features[:start]
