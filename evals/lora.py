"""What many adapters cost: 8 clients on 8 random adapters of every projection, against 8 on the model alone.

One server answers both in turns, so that a noisy machine slows both alike. Other flags go to `draftwood serve`.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import save_file

from draftwood.evals.bootstrap import interval, paired_gain, ratio
from draftwood.evals.gpu.random_model import random_lora
from draftwood.evals.load.client import Job
from draftwood.evals.local_server import MODEL_NAME, local_server
from draftwood.spec.config import DEFAULT_MODEL
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint

CLIENTS = 8
TASKS = ("Explain", "Write a short story about", "List five facts about", "Write a Python class that models")
TOPICS = ("tides", "a railway", "inflation", "bees", "a library", "volcanoes", "an orchestra", "a hospital")


def save_adapter(folder: Path, index: int, base: Checkpoint, rank: int, alpha: float) -> None:
    weights = random_lora(index, base.architecture, rank).weights
    modules = {name.removesuffix(".weight"): (a, b) for name, (a, b, _) in weights.items()}
    settings = {"peft_type": "LORA", "base_model_name_or_path": base.name, "target_modules": list(modules)}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"r": rank, "lora_alpha": alpha}))
    tensors = {f"{name}.lora_{side}.weight": own[at] for name, own in modules.items() for at, side in enumerate("AB")}
    save_file(tensors, folder / "adapter_model.safetensors")


def compare(args: argparse.Namespace, folder: Path, serve_flags: list[str]) -> None:
    names, base = [f"lora{index}" for index in range(CLIENTS)], Checkpoint.open(args.model)
    for index, name in enumerate(names):
        save_adapter(folder / name, index, base, args.rank, args.alpha)
    flags = [args.model, "--quantize", "int8", *(f"--lora-modules={name}={folder / name}" for name in names)]
    sides = {"the model alone": [MODEL_NAME] * CLIENTS, f"{CLIENTS} adapters": names}
    rows: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
    steps = dict.fromkeys(sides, 0.0)
    with local_server([*flags, *serve_flags]) as server, ThreadPoolExecutor(CLIENTS) as clients:

        def ask(model: str, topic: str) -> None:
            job = Job([{"role": "user", "content": f"{TASKS[turn % len(TASKS)]} {topic}."}], args.max_tokens)
            server.answer(job, model=model, ignore_eos=True, cache_salt=f"{turn} {topic}")

        for turn in range(-1, args.rounds):  # the first is not counted, since the controller is still calibrating
            for side in list(sides)[:: -1 if turn % 2 else 1]:
                before, start_s = server.decoded()[1], time.perf_counter()
                list(clients.map(ask, sides[side], TOPICS))
                if turn >= 0:
                    rows[side].append((CLIENTS * args.max_tokens, time.perf_counter() - start_s))
                    steps[side] += server.decoded()[1] - before
    for side, own in rows.items():
        per_step = args.rounds * CLIENTS * (args.max_tokens - 1) / steps[side]
        print(f"{side}: {ratio(own)['value']:.0f} tokens a second, {per_step:.2f} a step")
    print(f"with adapters: {interval(paired_gain(*reversed(rows.values())), '+.1%')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.allow_abbrev = False
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--alpha", type=float, default=2.0, help="at 2, an update has an eighth of its input's size")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=128)
    args, serve_flags = parser.parse_known_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, Path(folder), serve_flags)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
