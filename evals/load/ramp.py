"""Search for the highest rate at which latency limits hold."""

import math
from collections.abc import Callable

MAX_DOUBLINGS = 12
MAX_HALVINGS = 4
PRECISION = 1.1  # the search ends when the lowest rate that failed is within this of the highest that held


def highest_rate(holds: Callable[[float], bool], start: float) -> float | None:
    """Double or halve until one rate holds and another fails, then bisect. None if no rate held."""
    held, failed, rate = 0.0, math.inf, start
    while start / 2**MAX_HALVINGS <= rate <= start * 2**MAX_DOUBLINGS and failed > held * PRECISION:
        if holds(rate):
            held = rate
        else:
            failed = rate
        rate = 2 * held if failed == math.inf else math.sqrt(held * failed) if held else failed / 2
    return held or None
