"""Pausing all drafting while it loses time, and trying it again now and then."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import ref

from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.calibration import traffic_of
from draftwood.spec.speculation.tree import Tree

# In steps of plain decoding.
FIRST_CREDIT, MOST_CREDIT = 2.0, 12.0
ALLOWANCE = 0.002  # what each step may lose to drafting
FIRST_PAUSE, USUAL_PAUSE, LONGEST_PAUSE = 8, 32, 256
PAUSE_PER_DEBT = 1000  # so that probes cost about one step in this many


@dataclass
class Account:
    credit: float = FIRST_CREDIT
    most_pause: int = FIRST_PAUSE  # it grows with each pause, so that bad luck or a stall costs little
    paused_for: int = 0


class Pauses:
    """Drafting earns the tokens that are accepted, and pays for its time. It pauses when it falls into debt.

    Each kind of batch has its own account, so hot requests or a full batch do not hold up what comes after them.
    """

    def __init__(self) -> None:
        self.accounts = defaultdict[Hashable, Account](Account)
        self.account = Account()  # of the latest batch
        self.just_ended = False  # whether a pause ended with this step
        self.alone: Callable[[], Sequence | None] = lambda: None  # the latest batch, if that was one sequence

    def holds(self, trees: list[Tree]) -> bool:
        """Whether this step is to go without drafts."""
        if self.account.paused_for > 1 and len(trees) == 1 and trees[0].sequence is self.alone():
            self.account.paused_for -= 1  # finding its account again would take 0.2% of a small model's step
            return True
        self.alone = ref(trees[0].sequence) if len(trees) == 1 else lambda: None
        is_guided = any(tree.sequence.sampler.grammar or tree.sequence.request.prediction for tree in trees)
        account = self.account = self.accounts[len(trees).bit_length(), min(map(traffic_of, trees)), is_guided]
        if account.credit < 0:
            account.paused_for = min(max(round(-account.credit * PAUSE_PER_DEBT), USUAL_PAUSE), account.most_pause)
            account.credit, account.most_pause = 0.0, min(4 * account.most_pause, LONGEST_PAUSE)
        self.just_ended, account.paused_for = account.paused_for == 1, max(account.paused_for - 1, 0)
        return account.paused_for > 0

    def forget(self) -> None:
        self.accounts.clear()
        self.account = Account()

    def pay(self, steps: float) -> None:
        """A stall is no fault of the drafters, so one step can lose only so much."""
        self.account.credit += ALLOWANCE - min(steps, 1)

    def earn(self, steps: float) -> None:
        account = self.account
        account.credit = min(account.credit + steps, MOST_CREDIT)
        if account.credit > FIRST_CREDIT:
            account.most_pause, account.paused_for = FIRST_PAUSE, 0
