"""Who holds which page of the KV cache, and which pages hold a known prefix."""

import hashlib
import sys
from array import array
from collections import OrderedDict

from draftwood.spec.scheduling.sequence import Sequence
from draftwood.verify_kernels.batch import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """Every page is in one state: held by sequences, idle but still naming a prefix, or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.most_sequences = self.most_tree_rows = sys.maxsize  # at one time
        self.holders = [0] * size
        self.blank = list(reversed(range(size)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self.page_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self.blank) + len(self.idle)

    def grow(self, sequence: Sequence, pages: int) -> bool:
        """Bring the sequence up to that many pages, or return False and leave it as it was."""
        missing = pages - len(sequence.pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self.blank:
                page = self.blank.pop()
            else:
                page, _ = self.idle.popitem(last=False)
                del self.page_of[self.key_of.pop(page)]
            self.holders[page] = 1
            sequence.pages.append(page)
        return True

    def shrink(self, sequence: Sequence, pages: int) -> None:
        while len(sequence.pages) > pages:  # from the end, so that a prefix outlives what follows it
            self.drop(sequence.pages.pop())

    def drop(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            if page in self.key_of:
                self.idle[page] = None
            else:
                self.blank.append(page)

    def known_pages(self, sequence: Sequence) -> list[int]:
        """Cached pages that carry on from the sequence's last whole page."""
        pages, end = [], sequence.request.max_cached_tokens if sequence.scores_prompt else len(sequence.tokens)
        for index in range(sequence.computed // PAGE_TOKENS, end // PAGE_TOKENS):
            if (page := self.page_of.get(page_key(sequence, index))) is None:
                break
            pages.append(page)
        return pages

    def share(self, sequence: Sequence, pages: list[int]) -> None:
        """Take `known_pages` in place of computing them."""
        first = sequence.computed // PAGE_TOKENS
        for page in pages:
            self.holders[page] += 1
            self.idle.pop(page, None)
        for page in sequence.pages[first : first + len(pages)]:
            self.drop(page)
        sequence.pages[first : first + len(pages)] = pages
        # The last cached token is computed again, because logits and drafters need its hidden state.
        sequence.computed = max(sequence.computed, (first + len(pages)) * PAGE_TOKENS - 1)

    def chunk_limit(self, sequence: Sequence) -> int:
        """The most of its pending tokens that one step may compute."""
        return sequence.pending

    def publish(self, sequence: Sequence, start: int) -> None:
        """Offer others the pages that the sequence has filled since it had computed `start` tokens."""
        for index in range(start // PAGE_TOKENS, sequence.computed // PAGE_TOKENS):
            key, page = page_key(sequence, index), sequence.pages[index]
            if key not in self.page_of:
                self.page_of[key], self.key_of[page] = page, key


def page_key(sequence: Sequence, index: int) -> bytes:
    """A name for the tokens up to the end of that page, which nobody can forge."""
    keys = sequence.page_keys
    while len(keys) <= index:
        before = keys[-1] if keys else sequence.root_key
        tokens = array("q", sequence.tokens[len(keys) * PAGE_TOKENS : (len(keys) + 1) * PAGE_TOKENS])
        keys.append(hashlib.blake2b(before + tokens.tobytes(), digest_size=16).digest())
    return keys[index]
