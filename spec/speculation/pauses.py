"""Pausing all drafting while it loses time, and trying it again now and then."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from draftwood.spec.speculation.calibration import traffic_of
from draftwood.spec.speculation.tree import Tree

# In steps of plain decoding.
FIRST_CREDIT, MOST_CREDIT = 3.0, 12.0
ALLOWANCE = 0.002  # what each step may lose to drafting
SHORTEST_PAUSE, LONGEST_PAUSE = 8, 128


@dataclass
class Account:
    credit: float = FIRST_CREDIT
    next_pause: int = SHORTEST_PAUSE  # it doubles each time, so that bad luck or a stall costs little
    paused_for: int = 0


class Pauses:
    """Drafting earns the tokens that are accepted, and pays for its time. It pauses when it falls into debt.

    Each kind of batch has its own account, so hot requests or a full batch do not hold up what comes after them.
    """

    def __init__(self) -> None:
        self.accounts = defaultdict[Hashable, Account](Account)
        self.account = Account()  # of the latest batch
        self.just_ended = False  # whether a pause ended with this step

    def holds(self, trees: list[Tree]) -> bool:
        """Whether this step is to go without drafts."""
        is_guided = any(tree.sequence.sampler.grammar or tree.sequence.request.prediction for tree in trees)
        account = self.account = self.accounts[len(trees).bit_length(), min(map(traffic_of, trees)), is_guided]
        if account.credit < 0:
            account.credit, account.paused_for = 0.0, account.next_pause
            account.next_pause = min(2 * account.next_pause, LONGEST_PAUSE)
        self.just_ended, account.paused_for = account.paused_for == 1, max(account.paused_for - 1, 0)
        return account.paused_for > 0

    def pay(self, steps: float) -> None:
        """A stall is no fault of the drafters, so one step can lose only so much."""
        self.account.credit += ALLOWANCE - min(steps, 1)

    def earn(self, steps: float) -> None:
        account = self.account
        account.credit = min(account.credit + steps, MOST_CREDIT)
        if account.credit > FIRST_CREDIT:
            account.next_pause, account.paused_for = SHORTEST_PAUSE, 0
