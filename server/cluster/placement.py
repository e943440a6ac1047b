"""Which replica should take a prompt, by load and by what each has probably cached."""

import random
from collections.abc import Hashable, Mapping
from itertools import accumulate, takewhile
from typing import TypeVar

from cachetools import LRUCache

from draftwood.spec.scheduling.request import Request

BLOCK_TOKENS = 32
TOKENS_PER_REQUEST = 256  # finding this many cached is worth joining a queue that is one request longer
MOST_EXTRA_REQUESTS = 8  # so that a popular prefix spreads to other replicas

K = TypeVar("K", bound=Hashable)


def block_names(request: Request) -> list[int]:
    """A name for the prompt up to the end of each block. A clash costs only a worse choice of replica."""
    ends = range(BLOCK_TOKENS, len(request.prompt) + 1, BLOCK_TOKENS)
    blocks = (tuple(request.prompt[end - BLOCK_TOKENS : end]) for end in ends)
    scope = hash((request.cache_salt, request.lora))
    return list(accumulate(blocks, lambda name, block: hash((name, block)), initial=scope))[1:]


class Prefixes:
    """The prompts that one replica has lately been given."""

    def __init__(self, capacity_tokens: int = 2**18) -> None:
        self._names = LRUCache[int, None](max(capacity_tokens // BLOCK_TOKENS, 1))

    def known_tokens(self, names: list[int]) -> int:
        return BLOCK_TOKENS * len(list(takewhile(self._names.__contains__, names)))

    def add(self, names: list[int]) -> None:
        for name in reversed(names):  # so that a prefix outlives what follows it
            self._names[name] = None


def rank_replicas(names: list[int], prefixes: Mapping[K, Prefixes], loads: Mapping[K, int]) -> list[K]:
    """Best first. Ties are broken at random, or routers that cannot see each other would all pick the same one."""

    def cost(replica: K) -> tuple[float, float]:
        saved = min(prefixes[replica].known_tokens(names) / TOKENS_PER_REQUEST, MOST_EXTRA_REQUESTS)
        return loads.get(replica, 0) - saved, random.random()

    return sorted(prefixes, key=cost)
