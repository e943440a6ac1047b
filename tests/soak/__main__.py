"""Soaks servers of its own on loopback: one with heavy clients beside its streams, then one overloaded and killed.

python -m tests.soak --minutes 10
"""

import argparse
import asyncio
import sys

from tests.models import SMALL
from tests.server.running import serve
from tests.soak.heavy import CHUNK_MS, beside_heavy_clients
from tests.soak.overload import QUEUE, SEQUENCES, under_overload

PARTS = {  # each with its server's flags, and its share of the minutes
    "heavy": (beside_heavy_clients, ["--max-token-latency-ms", CHUNK_MS], 0.3),
    "overload": (under_overload, ["--max-queue", QUEUE], 1),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `draftwood serve`.")
    parser.add_argument("--minutes", type=float, default=10, help="of overload; heavy clients take 30%% more")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--model", default=SMALL)
    args, serve_flags = parser.parse_known_args()
    if not 0 < args.minutes <= 24 * 60:
        parser.error("--minutes must be above 0 and at most 1440")
    flags = f"--served-model-name soak --quantize int8 --kv-cache-gb 0.1 --max-num-seqs {SEQUENCES}".split()
    checks = {}
    for name in [args.only] if args.only else PARTS:
        soak, own_flags, share = PARTS[name]
        with serve(args.model, *flags, *own_flags, *serve_flags) as server:
            checks |= asyncio.run(soak(server, 60 * args.minutes * share))
    for check, passed in checks.items():
        print("ok  " if passed else "FAIL", check)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
