"""`run-batch` against HTTP clients, on the same rows: `python -m draftwood.evals.batch MODEL [ENGINE FLAGS]`.

The two take turns of a few seconds, each suspended during the other's. Neither's start-up is counted.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from pathlib import Path

import psutil

from draftwood.evals.load.client import Job
from draftwood.evals.local_server import local_server, stopped
from draftwood.spec.errors import UserError

TURN_S = 3.0
OPENINGS = ("Describe", "Name a use for", "Who needs", "Praise", "Where would I find", "Write a slogan for")
THINGS = ("ladders", "lemons", "violins", "maps", "bridges", "candles", "otters", "tractors", "socks", "comets")


def make_jobs(rows: int, max_tokens: int) -> list[Job]:
    draw = random.Random(0)
    texts = (f"{draw.choice(OPENINGS)} {draw.randrange(2, 1000)} {draw.choice(THINGS)}." for _ in range(rows))
    return [Job([{"role": "user", "content": text}], max_tokens) for text in texts]


def compare(flags: list[str], jobs: list[Job], clients: int, folder: Path) -> tuple[float, float]:
    """The seconds that the batch took, and that the clients did."""
    (source := folder / "in.jsonl").write_text("".join(json.dumps({"messages": job.messages}) + "\n" for job in jobs))
    command = [sys.executable, "-m", "draftwood", "run-batch", *flags, "-i", str(source), "-o", str(folder / "out")]
    command += ["--max-tokens", str(jobs[0].max_tokens), "--temperature", "0", "--log-level", "info"]
    log, batch_s, clients_s = folder / "log", 0.0, 0.0

    def wait_for_log(text: str) -> None:
        while text not in log.read_text() and batch.poll() is None:
            time.sleep(0.05)

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        server = stack.enter_context(local_server(flags))
        batch = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stack.enter_context(log.open("w")))
        stack.callback(batch.kill)
        process, ended, sent = psutil.Process(batch.pid), pool.submit(wait_for_log, "(100%)"), None
        wait_for_log("running the batch")
        while not (ended.done() and sent and sent.done()):
            with server.stopped():
                start_s = time.monotonic()
                wait([ended], TURN_S)
                batch_s += time.monotonic() - start_s
            if batch.returncode or "failed, and" in log.read_text():
                raise UserError(f"the batch failed:\n{log.read_text()}")
            if ended.done():
                batch.wait()
            with nullcontext() if ended.done() else stopped(process):
                start_s, sent = time.monotonic(), sent or pool.submit(server.send, jobs, clients)
                wait([sent], TURN_S)
                clients_s += time.monotonic() - start_s
        sent.result()
    return batch_s, clients_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--max-tokens", type=int, default=8)
    parser.add_argument("--clients", type=int, default=32)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        batch_s, clients_s = compare(flags, make_jobs(args.rows, args.max_tokens), args.clients, Path(folder))
    print(f"run-batch: {args.rows / batch_s:.1f} rows a second; {args.clients} clients: {args.rows / clients_s:.1f}")
    print(f"ratio: {clients_s / batch_s:.2f}")


if __name__ == "__main__":
    main()
