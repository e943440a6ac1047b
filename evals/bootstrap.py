"""95% intervals for ratios of sums. Whole prompts are resampled, since the steps of one answer are not independent."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def estimate(rows: Sequence[Sequence[float]], statistic: Callable[..., NDArray]) -> Estimate:
    """`statistic` takes the sum of each column."""
    table, random = np.array(rows, float), np.random.default_rng(0)
    sums = np.array([table[random.integers(len(table), size=len(table))].sum(0) for _ in range(RESAMPLES)])
    low, high = np.percentile(statistic(*sums.T), [2.5, 97.5])
    return Estimate(value=float(statistic(*table.sum(0))), low=float(low), high=float(high))


def ratio(rows: Sequence[tuple[float, float]]) -> Estimate:
    return estimate(rows, lambda tokens, steps: tokens / steps)


def paired_gain(ours: Sequence[tuple[float, float]], theirs: Sequence[tuple[float, float]]) -> Estimate:
    """How far one ratio lies above another over the same prompts: 0.1 is 10% more."""
    rows = [(*a, *b) for a, b in zip(ours, theirs, strict=True)]
    return estimate(rows, lambda a, b, c, d: (a / b) / (c / d) - 1)


def interval(estimate: Estimate, form: str = ".2f") -> str:
    return f"{estimate['value']:{form}} ({estimate['low']:{form}} to {estimate['high']:{form}})"
