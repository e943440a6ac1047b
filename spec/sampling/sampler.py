"""The one sampler. It sees a sequence a token at a time, and knows nothing of drafts."""

from collections import Counter

import torch
from torch import Tensor

from draftwood.spec.outputs import Logprobs
from draftwood.spec.sampling.bad_words import BadWords
from draftwood.spec.sampling.grammar import Grammar
from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels.interface import Kernels, SamplingMetadata


class Sampler:
    def __init__(self, request: Request, end_tokens: frozenset[int], grammar: Grammar | None) -> None:
        self.request, self.end_tokens, self.grammar = request, end_tokens, grammar
        how = self.sampling = request.sampling
        self.metadata = SamplingMetadata(how.temperature, how.top_k, how.top_p, how.min_p, how.seed % 2**64)
        self.seen = set(request.prompt) if how.repetition_penalty != 1 else set()
        self.counts: Counter[int] = Counter()  # of the output
        self.drawn = 0
        self.bad_words = BadWords(how.bad_words) if how.bad_words else None
        self.masks = bool(grammar or self.bad_words)  # which tokens are allowed depends on the order of earlier ones
        self.adjusts = bool(self.seen or how.frequency_penalty or how.presence_penalty or how.logit_bias or self.masks)
        for token in request.resumed:
            self.advance(token)

    def choose(self, logits: Tensor, kernels: Kernels) -> int:
        """The next token, from logits of [vocabulary]."""
        if self.adjusts or self.drawn < self.request.min_tokens:
            logits = self.adjusted(logits)
        return kernels.sample(logits, self.metadata, len(self.request.prompt) + self.drawn)

    def advance(self, token: int) -> None:
        self.drawn += 1
        self.counts[token] += 1
        if self.seen:
            self.seen.add(token)
        if self.grammar:
            self.grammar.advance(token)
        if self.bad_words:
            self.bad_words.advance(token)

    def adjusted(self, logits: Tensor) -> Tensor:
        how, logits = self.sampling, logits.clone()
        if self.seen:
            tokens = torch.tensor(list(self.seen), device=logits.device)
            values = logits[tokens]
            logits[tokens] = torch.where(values > 0, values / how.repetition_penalty, values * how.repetition_penalty)
        if self.counts and (how.frequency_penalty or how.presence_penalty):
            counts = logits.new_tensor(list(self.counts.values()))
            logits[list(self.counts)] -= counts * how.frequency_penalty + how.presence_penalty
        if how.logit_bias:
            logits[list(how.logit_bias)] += logits.new_tensor(list(how.logit_bias.values()))
        if self.grammar:
            logits.masked_fill_(~self.grammar.allowed()[: len(logits)].to(logits.device), -torch.inf)
        if self.bad_words:
            logits[self.bad_words.banned()] = -torch.inf
        if self.drawn < self.request.min_tokens and self.end_tokens:
            longer = logits.index_fill(0, torch.tensor(list(self.end_tokens), device=logits.device), -torch.inf)
            if longer.max() > -torch.inf:  # a finished grammar allows nothing but the end
                return longer
        return logits


def score(logits: Tensor, tokens: list[int], alternatives: int, kernels: Kernels) -> list[Logprobs]:
    """The logprobs of one token for each of [rows, vocabulary]."""
    own = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    return [
        Logprobs(logit - total, [(token, value - total) for token, value in zip(best, values, strict=True)])
        for logit, best, values, total in zip(own, *kernels.rank(logits, alternatives), strict=True)
    ]
