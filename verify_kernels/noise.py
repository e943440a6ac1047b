"""The noise that every back end samples with: a pure function of the seed, the position and the token."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def gumbel(seeds: ArrayLike, positions: ArrayLike, tokens: ArrayLike) -> NDArray[np.float64]:
    """Standard Gumbel noise. The arguments broadcast."""
    seed, position, token = (np.array(x, np.uint64, ndmin=1) for x in (seeds, positions, tokens))
    key = mix(mix(seed + GOLDEN) + position * GOLDEN)
    bits = mix(key + token * GOLDEN) >> np.uint64(12)
    # Strictly inside (0, 1): an end point would give infinite noise, and a random token would win.
    tail = (bits.astype(np.float64) + 0.5) * 2.0**-52
    return -np.log(-np.log1p(-tail))
