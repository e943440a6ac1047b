"""What `serve --learn` gains, and what it costs, on servers that this starts on loopback.

python -m draftwood.evals.learning gain PROMPTS --general CHAT_PROMPTS --distill-epochs 100
python -m draftwood.evals.learning cost PROMPTS
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from draftwood.evals.bootstrap import interval, paired_gain
from draftwood.evals.load.client import Job
from draftwood.evals.load.workload import real_jobs
from draftwood.evals.local_server import LocalServer, local_server
from draftwood.spec.config import EngineConfig
from draftwood.spec.datasets.prompts import read_conversations
from draftwood.spec.errors import UserError
from draftwood.training.learning.folder import LearnFolder
from draftwood.training.learning.settings import LearnConfig, round_is_due

CLIENTS = 8
LOOK_S = 0.5
PAUSE_S = 1.5  # before a timed request, so that the learner is running when it arrives


def read_jobs(path: Path, category: str | None, count: int, max_tokens: int) -> list[Job]:
    """The first that many different prompts."""
    chats = [chat for chat in read_conversations(path) if category in (None, chat.category)]
    distinct = list({repr((chat.messages, chat.prompt_tokens)): chat for chat in chats}.values())
    if len(distinct) < count:
        raise UserError(f"{path} has {len(distinct)} different prompts of that kind, and this needs {count}")
    return list(islice(real_jobs(distinct, max_tokens), count))


def tokens_per_step(server: LocalServer, jobs: Sequence[Job]) -> float:
    tokens_before, steps_before = server.decoded()
    server.send(jobs, CLIENTS)
    tokens, steps = server.decoded()
    return (tokens - tokens_before) / (steps - steps_before)


def wait_for(server: LocalServer, condition: Callable[[], object], *watched: LocalServer) -> None:
    while not condition():
        if server.metric("draftwood:learning_problems_total"):
            raise UserError(f"learning failed: {server.learning_log()[-1]}")
        for each in watched:
            each.note_memory()
        time.sleep(LOOK_S)


def wait_until_learned(server: LocalServer, folder: Path) -> None:
    """Until no round runs or is due, and the newest version serves."""
    config, learned = LearnConfig(folder=folder, engine=EngineConfig()), LearnFolder(folder)
    wait_for(server, lambda: server.metric("draftwood:learning_rounds_total"))
    wait_for(server, lambda: not round_is_due(config) and server.metric("draftwood:learning_state", state="collecting"))
    if version := learned.current(print):
        wait_for(server, lambda: server.metric("draftwood:learning_version") == version.number)


def distill(args: argparse.Namespace, recordings: Path, out: Path, wall_s: float) -> float:
    """Fit an adapter to the recorded requests, with the same threads as the learner. Returns its processor time."""
    command = [sys.executable, "-m", "draftwood", "distill", args.model, "--lora", "--prompts", str(recordings)]
    command += ["--out", str(out), "--minutes", str(wall_s / 60), "--set", f"epochs={args.distill_epochs}"]
    command += [f"--threads={args.threads}"] if args.threads else []
    command += [f"--init={args.draft}"] if args.draft else []
    start_s = sum(os.times()[2:4])
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise UserError(f"distill failed: {result.stderr.strip().splitlines()[-1]}")
    return sum(os.times()[2:4]) - start_s


def gain(args: argparse.Namespace, flags: list[str], folder: Path, traffic: list[Job], new: list[Job]) -> None:
    """The learning server sizes its own trees. Fixed ones would make it several times slower to write general chat."""
    measured = {"new requests of that kind": new}
    if args.general:
        measured["general chat"] = read_jobs(args.general, args.general_category, len(new), args.max_tokens)

    def measure(*draft: str) -> dict[str, float]:
        with local_server([*flags, "--tree-rows", str(args.rows), *draft]) as server:
            return {name: tokens_per_step(server, jobs) for name, jobs in measured.items()}

    before = measure()
    with local_server([*flags, "--learn", str(recordings := folder / "learned")]) as server:
        cpu_s = wall_s = 0.0
        for start in range(0, len(traffic), wave := args.wave or len(traffic)):
            server.send(traffic[start : start + wave], CLIENTS)
            start_cpu_s, start_s = server.cpu_s(), time.monotonic()
            time.sleep(args.idle_s or PAUSE_S)  # at least for the last recordings
            if not args.idle_s:
                wait_until_learned(server, recordings)
            cpu_s, wall_s = cpu_s + server.cpu_s() - start_cpu_s, wall_s + time.monotonic() - start_s
        print(f"after {len(traffic)} requests, {wall_s:.0f} idle seconds and {cpu_s:.0f} s of processor time:")
        print(*server.learning_log(), sep="\n")
    after = measure(f"--draft={recordings}") if LearnFolder(recordings).current(print) else before
    for name, ours in after.items():
        print(f"{name}: {before[name]:.2f} to {ours:.2f} tokens a step, {ours / before[name]:.2f} times", flush=True)
    if args.distill_epochs:
        print(f"`distill --lora` took {distill(args, recordings, folder / 'adapter', wall_s):.0f} s of processor time:")
        for name, theirs in measure(f"--draft={folder / 'adapter'}").items():
            print(f"{name}: {theirs:.2f} tokens a step, and --learn has {after[name] / theirs:.2f} times that")


def cost(args: argparse.Namespace, flags: list[str], folder: Path, traffic: list[Job], new: list[Job]) -> None:
    """Each request goes to both servers in turn, while the other is stopped."""
    with local_server(flags) as plain, local_server([*flags, "--learn", str(folder)]) as learning:
        for server in (plain, learning):
            server.send(traffic, CLIENTS)
            server.note_memory()
        wait_for(learning, lambda: learning.metric("draftwood:learning_state", state="training"))
        rows: dict[LocalServer, list[tuple[float, float]]] = {plain: [], learning: []}
        for number, job in enumerate(new):
            if learning.metric("draftwood:learning_rounds_total"):
                break  # a new draft would flatter the learning server
            for server, other in [(plain, learning), (learning, plain)][:: -1 if number % 2 else 1]:
                with other.stopped():
                    time.sleep(PAUSE_S)
                    [sample] = server.send([job], 1)
                rows[server].append((sample.output_tokens, sample.end_s - sample.sent_s))
                server.note_memory()
        wait_for(learning, lambda: learning.metric("draftwood:learning_rounds_total"), plain, learning)
        change = interval(paired_gain(rows[learning], rows[plain]), "+.1%")
        print(f"tokens a second of one client, over {len(rows[plain])} requests during a round: {change}")
        with_gb, without_gb = learning.peak_bytes / 1e9, plain.peak_bytes / 1e9
        print(f"peak memory: {with_gb:.2f} GB against {without_gb:.2f} GB, {with_gb - without_gb:.2f} GB more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `draftwood serve`.")
    parser.formatter_class, parser.allow_abbrev, add = argparse.RawDescriptionHelpFormatter, False, parser.add_argument
    add("measure", choices=("gain", "cost"))
    add("prompts", type=Path, help="of one kind; the first are the traffic, and those after them are measured")
    add("--category", help="use only the prompts that have this category")
    add("--general", type=Path, metavar="FILE", help="prompts of general chat, on which little should be lost")
    add("--general-category", metavar="CATEGORY")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--requests", type=int, default=120, help="to learn from; at least 48")
    add("--new-requests", type=int, default=40, help="to measure")
    add("--max-tokens", type=int, default=200)
    add("--rows", type=int, default=16, help="of each tree, for `gain`")
    add("--idle-s", type=float, help="for `gain`, how long the learner gets (default: until no round is due)")
    add("--wave", type=int, help="for `gain`, let the server learn after each that many requests; at least 48")
    add(
        "--distill-epochs", type=float, help="for `gain`, compare with `distill --lora`, given as long and those passes"
    )
    add("--draft", help="to start from (default: the shipped one)")
    add("--threads", type=int, help="of the server, its learner and `distill`")
    args, serve_flags = parser.parse_known_args()
    if min(args.requests, args.wave or 48) < 48 or args.new_requests < 2:
        parser.error("--requests and --wave must be at least 48, and --new-requests at least 2")
    try:
        jobs = read_jobs(args.prompts, args.category, args.requests + args.new_requests, args.max_tokens)
        flags = [args.model, "--quantize", "int8", "--kv-cache-gb", "0.25", *serve_flags]
        flags += [f"--{name}={value}" for name in ("draft", "threads") if (value := getattr(args, name))]
        with tempfile.TemporaryDirectory() as folder:
            measure = gain if args.measure == "gain" else cost
            measure(args, flags, Path(folder), jobs[: args.requests], jobs[args.requests :])
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
