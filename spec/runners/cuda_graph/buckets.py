"""The few sizes that steps are padded to."""

from bisect import bisect_left

GRAPHED_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
LARGE_STEP = 64  # a step of more rows hides its own launches, so it needs no graph, and is padded to a multiple of this
MOST_DRAFTED_ROWS = 512  # in one step; by then, rows are far from free on any GPU


def row_bucket(rows: int) -> int:
    if rows > GRAPHED_ROWS[-1]:
        return -(-rows // LARGE_STEP) * LARGE_STEP
    return GRAPHED_ROWS[bisect_left(GRAPHED_ROWS, rows)]


def row_buckets(least: int, most: int) -> list[int]:
    """From the bucket of `least` to that of `most`."""
    buckets = [row_bucket(least)]
    while buckets[-1] < most:
        buckets.append(row_bucket(buckets[-1] + 1))
    return buckets


def batch_bucket(sequences: int) -> int:
    return 1 << (sequences - 1).bit_length()
