"""Seconds from `draftwood serve` to its first token, and from its engine's death to the next, on loopback.

Starts with a filled cache take turns with starts that have none. The cache is a temporary one. Other flags go to the
server.

usage: python -m draftwood.evals.startup [--model MODEL] [--rounds N]
"""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

from draftwood.evals.display import print_table
from draftwood.evals.load.client import Job
from draftwood.evals.local_server import local_server
from draftwood.spec.config import DEFAULT_MODEL
from draftwood.spec.errors import UserError


def measure(flags: list[str], rounds: int) -> dict[str, list[float]]:
    seconds, job = defaultdict[str, list[float]](list), Job([], max_tokens=1, exact=True, tokens=range(100, 108))
    with tempfile.TemporaryDirectory() as folder:
        for name in ["first start", *["no cache", "second start"] * rounds]:
            os.environ |= {"DRAFTWOOD_CACHE_ROOT": folder, "DRAFTWOOD_CACHE_GB": "0" if name == "no cache" else "1000"}
            start_s = time.perf_counter()
            with local_server(flags) as server:
                server.send([job], 1)
                seconds[name].append(time.perf_counter() - start_s)
                if name == "second start":
                    start_s = time.perf_counter()
                    server.restart_engine()
                    server.send([job], 1)
                    seconds["engine's restart"].append(time.perf_counter() - start_s)
            os.sync()  # or writing the cache out would slow the next start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.allow_abbrev = False
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 101), metavar="1..100")
    args, serve_flags = parser.parse_known_args()
    try:
        seconds = measure([args.model, "--quantize", "int8", *serve_flags], args.rounds)
    except UserError as error:
        sys.exit(str(error))
    uncached_s = median(seconds["no cache"])
    rows = [
        (name, f"{median(each):.1f}", f"{min(each):.1f} to {max(each):.1f}", f"{median(each) / uncached_s:.2f}")
        for name, each in seconds.items()
    ]
    print_table(["", "median, s", "range", "of no cache"], rows)


if __name__ == "__main__":
    main()
