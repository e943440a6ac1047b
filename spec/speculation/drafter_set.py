"""The drafters and observers of one engine. Answers never depend on them, so one that fails is simply dropped."""

import logging
import traceback
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec

from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Drafter, Observer

log = logging.getLogger(__name__)

P = ParamSpec("P")


class DrafterSet:
    def __init__(self, drafters: Iterable[Drafter]) -> None:
        self.drafters = sorted(drafters, key=lambda drafter: drafter.costly)  # a free guess may spare a pass
        self.observers: list[Observer] = []  # these are the caller's own, and their errors are raised
        self.dropped: list[str] = []  # names that no step has reported yet

    @property
    def aux_layers(self) -> set[int]:
        return {layer for follower in (*self.drafters, *self.observers) for layer in follower.aux_layers}

    def each(self, work: Callable[Concatenate[Drafter, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        for drafter in tuple(self.drafters):
            try:
                work(drafter, *args, **kwargs)
            except Exception as error:
                self.drop(drafter, error)

    def drop(self, drafter: Drafter, error: Exception) -> None:
        self.drafters.remove(drafter)
        self.dropped.append(drafter.name)
        place = traceback.extract_tb(error.__traceback__)[-1]
        reason = error if isinstance(error, UserError) else type(error).__name__  # other messages might quote a prompt
        log.error("dropped the %s drafter: %s at %s:%s", drafter.name, reason, place.filename, place.lineno)

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        self.each(lambda drafter: drafter.commit(commits, states))
        for observer in self.observers:
            observer.commit(commits, states)

    def release(self, sequence: Sequence) -> None:
        self.each(lambda drafter: drafter.release(sequence))
        for observer in self.observers:
            observer.release(sequence)
