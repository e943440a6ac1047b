"""A prior for any model: n-gram counts over a fixed text that assistants wrote, in the model's own tokens."""

import json
import lzma
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwood.spec.text.snapshot import TokenizerSnapshot
from draftwood.spec.utils.cache import DiskCache

CORPUS = Path(__file__).with_name("prior.jsonl.xz")  # one JSON string a line, in random order
LONGEST_CONTEXT, MOST_FOLLOWERS = 6, 8
DISCOUNT, STRENGTH = 0.6, 1.0  # of the Pitman-Yor smoothing
CHARS_PER_VOCABULARY_ENTRY = 200  # a small vocabulary needs many tokens for a text, so it gets less of it

Ints = NDArray[np.int64]


class Prior:
    """A trie of contexts, each read from its last token back. Context 0 is the empty one.

    The table holds 32-bit values: the numbers of contexts and of followers, and then the six rows below.
    """

    def __init__(self, table: bytes | bytearray) -> None:
        ints, floats = memoryview(table).cast("i"), memoryview(table).cast("f")
        contexts, followers = ints[:2]
        ends = np.cumsum([2, *[contexts + 1] * 4, followers, followers]).tolist()
        rows = [slice(start, end) for start, end in pairwise(ends)]
        self.labels = ints[rows[0]]  # the token that a context has before its parent's. Siblings are sorted by it
        self.first_child, self.first_follower = ints[rows[1]], ints[rows[2]]
        self.backoff = floats[rows[3]]  # the share that a context leaves to its parent
        self.followers, self.shares = ints[rows[4]], floats[rows[5]]  # each context's, the likeliest first

    def contexts(self, tail: Sequence[int]) -> list[int]:
        """The contexts that end `tail`, from the shortest."""
        labels, first_child, found = self.labels, self.first_child, [context := 0]
        for token in reversed(tail):
            end = first_child[context + 1]
            context = bisect_left(labels, token, first_child[context], end)
            if context == end or labels[context] != token:
                break
            found.append(context)
        return found

    def add_to(self, chances: dict[int, float], contexts: list[int], weight: float, least: float) -> None:
        """Add `weight` times the chance of each token after those contexts, leaving out parts below `least`."""
        followers, shares, first = self.followers, self.shares, self.first_follower
        for context in reversed(contexts):
            for at in range(first[context], first[context + 1]):
                if (part := weight * shares[at]) < least:
                    break
                chances[followers[at]] = chances.get(followers[at], 0.0) + part
            weight *= self.backoff[context]


def load_prior(snapshot: TokenizerSnapshot, vocab_size: int, corpus: Path = CORPUS) -> Prior:
    def sources() -> list[bytes]:
        return [Path(__file__).read_bytes(), corpus.read_bytes(), snapshot.digest, b"%d" % vocab_size]

    def make() -> bytearray:
        tokenizer, texts = snapshot.open(), read_corpus(corpus, CHARS_PER_VOCABULARY_ENTRY * vocab_size)
        return count_ngrams((tokenizer.encode(text, add_special_tokens=False) for text in texts), vocab_size)

    return Prior(DiskCache().get("prior", sources, make))


def read_corpus(corpus: Path, chars: float) -> Iterator[str]:
    """Texts from the start, until they hold that many characters."""
    with lzma.open(corpus) as lines:
        for line in lines:
            yield (text := json.loads(line))
            if (chars := chars - len(text)) <= 0:
                return


def count_ngrams(texts: Iterable[list[int]], vocab_size: int) -> bytearray:
    """`Prior`'s table. No context or follower holds a token that the model lacks, or runs from one text to the next."""
    tokens = np.fromiter(chain.from_iterable((-1, *text) for text in texts), np.int32)
    text_of = np.cumsum(tokens < 0, dtype=np.int32)
    tokens[tokens >= vocab_size] = -1
    # Each place in the text that still has a context of this length, and that context's number among those.
    places = np.flatnonzero(tokens >= 0)
    owners, labels, levels = np.zeros_like(places), np.zeros(1, np.int64), list[Any]()
    for length in range(1, LONGEST_CONTEXT + 2):
        totals, *followers = count_followers(owners, tokens[places], text_of[places], len(labels), vocab_size)
        # A longer context can only say the same as one that was seen once.
        goes_on = (totals[owners] > 1) & (tokens[places - length] >= 0) & (length <= LONGEST_CONTEXT)
        places = places[goes_on]
        longer, owners = np.unique(owners[goes_on] * vocab_size + tokens[places - length], return_inverse=True)
        levels.append((labels, np.bincount(longer // vocab_size, minlength=len(labels)), *followers))
        if not len(labels := longer % vocab_size):
            break
    labels, children, counts, backoff, following, shares = map(np.concatenate, zip(*levels, strict=True))
    ints = [len(labels), len(following)], labels, [0], [1], 1 + children.cumsum(), [0], counts.cumsum()
    table = bytearray(np.concatenate(ints, dtype=np.int32, casting="unsafe"))
    for row, dtype in ((np.append(backoff, 0), np.float32), (following, np.int32), (shares, np.float32)):
        table += row.astype(dtype).data
    return table


def count_followers(
    owners: Ints, tokens: NDArray[np.int32], text_of: NDArray[np.int32], contexts: int, vocab_size: int
) -> tuple[NDArray[Any], ...]:
    """For each context: its count, how many followers it keeps, and its backoff. Then those followers, and shares.

    An n-gram counts once in each text, so that a text which repeats itself does not outweigh the others.
    """
    ngrams = owners * vocab_size + tokens
    order = ngrams.argsort(stable=True)
    ngrams, text_of = ngrams[order], text_of[order]
    is_new = (np.diff(ngrams, prepend=-1) != 0) | (np.diff(text_of, prepend=-1) != 0)
    ngrams, counts = np.unique(ngrams[is_new], return_counts=True)
    owners, tokens = np.divmod(ngrams, vocab_size)
    totals, kinds = np.bincount(owners, counts, contexts), np.bincount(owners, minlength=contexts)
    ranks = np.arange(len(owners)) - (kinds.cumsum() - kinds)[owners]
    best = np.lexsort((-counts, owners))[ranks < MOST_FOLLOWERS]
    shares = (counts[best] - DISCOUNT) / (totals[owners[best]] + STRENGTH)
    backoff = (DISCOUNT * kinds + STRENGTH) / (totals + STRENGTH)
    return totals, np.minimum(kinds, MOST_FOLLOWERS), backoff, tokens[best], shares
