"""The drafters and observers of one engine. Outputs never depend on them, so one that fails is simply dropped."""

import logging
import traceback
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, TypeVar

from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Drafter, Observer, RankedTree

log = logging.getLogger(__name__)

D = TypeVar("D", bound=Observer)
P = ParamSpec("P")


class DrafterSet:
    def __init__(self, drafters: Iterable[Observer]) -> None:
        self.drafters = list(drafters)
        self.observers: list[Observer] = []  # these are the caller's own, and their errors are raised
        self.dropped: list[str] = []  # names that no step has reported yet

    def replace(self, old: Observer | None, new: Observer) -> None:
        """The draft model's drafter comes last, since a free guess may spare it a pass."""
        self.drafters[:] = [*(drafter for drafter in self.drafters if drafter is not old), new]

    @property
    def aux_layers(self) -> set[int]:
        return {layer for observer in (*self.drafters, *self.observers) for layer in observer.aux_layers}

    @property
    def on_host(self) -> list[Drafter]:
        """A tree builder that runs in CUDA graphs is no `Drafter`: the host never asks it for proposals."""
        return [drafter for drafter in self.drafters if isinstance(drafter, Drafter)]

    def each(
        self, drafters: Iterable[D], work: Callable[Concatenate[D, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        for drafter in tuple(drafters):
            try:
                work(drafter, *args, **kwargs)
            except Exception as error:
                self.drop(drafter, error)

    def drop(self, drafter: Observer, error: Exception) -> None:
        self.drafters.remove(drafter)
        self.dropped.append(drafter.name)
        place = traceback.extract_tb(error.__traceback__)[-1]
        reason = error if isinstance(error, UserError) else type(error).__name__  # other messages might quote a prompt
        log.error("dropped the %s drafter: %s at %s:%s", drafter.name, reason, place.filename, place.lineno)

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        self.each(self.drafters, lambda drafter: drafter.commit(commits, states))
        for observer in self.observers:
            observer.commit(commits, states)

    def recycle(self, trees: list[RankedTree]) -> None:
        self.each(self.on_host, lambda drafter: drafter.recycle(trees))

    def release(self, sequence: Sequence) -> None:
        self.each(self.drafters, lambda drafter: drafter.release(sequence))
        for observer in self.observers:
            observer.release(sequence)
