"""The page pool of a model with recurrent layers. It also shares out the slots that hold their states.

A state cannot be wound back, so cached pages are of use only up to a place where a copy of the state was kept. Such a
snapshot takes a slot that no running sequence needs. One is made near the end of each prompt, for the next turn, and
one where a prompt parts from those before it, for the next prompt that begins alike.
"""

from collections import OrderedDict
from collections.abc import Callable

from draftwood.spec.scheduling.page_pool import PagePool, page_key
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.verify_kernels.batch import MAX_DRAFTED_ROWS, PAGE_TOKENS

TURN_OPENING = 8  # tokens at the end of a prompt, which a chat template may write in another way once they are history


class StatePool(PagePool):
    def __init__(self, size: int, slots: int, copy_state: Callable[[int, int], None]) -> None:
        super().__init__(size)
        self.most_sequences, self.most_tree_rows, self.copy_state = slots, MAX_DRAFTED_ROWS, copy_state
        self.blank_slots = list(reversed(range(slots)))
        # By a page's key, the state before that page's last token. The longest unused come first.
        self.snapshots: OrderedDict[bytes, int] = OrderedDict()
        self.due: dict[Sequence, int] = {}  # the page at whose end a sequence will leave its next snapshot

    def take_slot(self) -> int:
        return self.blank_slots.pop() if self.blank_slots else self.snapshots.popitem(last=False)[1]

    def grow(self, sequence: Sequence, pages: int) -> bool:
        is_new = not sequence.pages
        if (grown := super().grow(sequence, pages)) and is_new:
            sequence.state_slot = self.take_slot()
        return grown

    def shrink(self, sequence: Sequence, pages: int) -> None:
        if sequence.pages and not pages:
            self.blank_slots.append(sequence.state_slot)
            self.due.pop(sequence, None)
        super().shrink(sequence, pages)

    def known_pages(self, sequence: Sequence) -> list[int]:
        pages = super().known_pages(sequence)
        while pages and self.key_of[pages[-1]] not in self.snapshots:
            pages.pop()
        return pages

    def share(self, sequence: Sequence, pages: list[int]) -> None:
        self.snapshots.move_to_end(key := self.key_of[pages[-1]])
        snapshot = self.snapshots[key]
        if not sequence.pages:
            sequence.state_slot = self.take_slot()  # at worst the snapshot's own
        self.copy_state(snapshot, sequence.state_slot)
        super().share(sequence, pages)

    def chunk_limit(self, sequence: Sequence) -> int:
        parting = sequence.computed // PAGE_TOKENS + len(super().known_pages(sequence))
        for pages in sorted([parting, (len(sequence.request.prompt) - TURN_OPENING) // PAGE_TOKENS]):
            if (rows := pages * PAGE_TOKENS - 1 - sequence.computed) > 0:
                self.due[sequence] = pages - 1
                return rows
        return sequence.pending

    def publish(self, sequence: Sequence, start: int) -> None:
        super().publish(sequence, start)
        page = self.due.pop(sequence, None)
        if page is None or sequence.computed != (page + 1) * PAGE_TOKENS - 1:
            return
        if (key := page_key(sequence, page)) not in self.snapshots and (self.blank_slots or self.snapshots):
            self.snapshots[key] = self.take_slot()
            self.copy_state(sequence.state_slot, self.snapshots[key])
