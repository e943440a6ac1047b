"""What pipeline stages cost and gain: a server of N stages against one of a single process, with one thread each.

usage: python -m draftwood.evals.stages PROMPTS [--model MODEL] [-pp 2]

The servers answer the same prompts in turns, and the other is stopped meanwhile. Other flags go to both.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import islice

import psutil

from draftwood.evals.bootstrap import interval, paired_gain, ratio
from draftwood.evals.load.client import Job
from draftwood.evals.load.workload import real_jobs
from draftwood.evals.local_server import LocalServer, local_server
from draftwood.server.engine_client.worker import SLOW_IMPORTS
from draftwood.spec.config import DEFAULT_MODEL
from draftwood.spec.datasets.prompts import read_conversations
from draftwood.spec.errors import UserError

COMPARED_ANSWERS = 4


def private_mb(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def libraries_mb() -> float:
    """Of a process that has only imported what an engine does."""
    command = [sys.executable, "-u", "-c", f"import {', '.join(SLOW_IMPORTS)}; input('ready')"]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        size_mb = private_mb(process)
        process.kill()
    return size_mb


def compare_rates(staged: LocalServer, single: LocalServer, rounds: Sequence[Sequence[Job]], clients: int) -> None:
    rows: dict[LocalServer, list[tuple[float, float]]] = {staged: [], single: []}
    for turn, jobs in enumerate(rounds):
        for server, other in [(staged, single), (single, staged)][:: -1 if turn % 2 else 1]:
            with other.stopped():
                start_s = time.perf_counter()
                tokens = sum(sample.output_tokens for sample in server.send(jobs, clients))
                rows[server].append((tokens, time.perf_counter() - start_s))
    rates = " against ".join(f"{ratio(own)['value']:.1f}" for own in rows.values())
    print(f"total tokens a second at {clients} clients: {rates}, {interval(paired_gain(*rows.values()), '+.0%')}")


def compare(args: argparse.Namespace, serve_flags: list[str]) -> None:
    flags, count = [args.model, "--quantize", "int8", "--threads", "1", *serve_flags], args.requests
    jobs = list(islice(real_jobs(read_conversations(args.prompts), args.max_tokens), args.rounds * count))
    with local_server(flags) as single, local_server([*flags, "-pp", str(args.stages)]) as staged:
        base_mb = libraries_mb()
        [whole_mb], each_mb = ([private_mb(own) - base_mb for own in s.engine_processes()] for s in (single, staged))
        shares = ", ".join(f"{own_mb:.0f} MB ({own_mb / whole_mb:.2f})" for own_mb in each_mb)
        print(f"memory at the start, beyond the libraries' {base_mb:.0f} MB: {shares}, against {whole_mb:.0f} MB")
        compare_rates(staged, single, [jobs[at : at + count] for at in range(0, len(jobs), count)], args.clients)
        some, fields = jobs[:COMPARED_ANSWERS], {"logprobs": True, "top_logprobs": 5, "temperature": 0.7, "seed": 0}
        same = sum(staged.choice(job, **fields) == single.choice(job, **fields) for job in some)
        print(f"sampled answers with the same tokens and logprobs: {same} of {len(some)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.allow_abbrev = False
    parser.add_argument("prompts", help="in any form that distill reads")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pipeline-parallel-size", "-pp", dest="stages", type=int, default=2)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=48, help="in each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=96)
    args, serve_flags = parser.parse_known_args()
    if min(args.clients, args.requests, args.rounds, args.max_tokens) < 1:
        parser.error("--clients, --requests, --rounds and --max-tokens must be at least 1")
    try:
        compare(args, serve_flags)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
