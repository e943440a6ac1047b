"""Decoding speed under the controller, fixed trees, no draft and a useless draft, at several loads, on a CPU.

usage: python -m draftwood.evals.policies PROMPTS.jsonl [--loads 1,8,32]

The policies take turns on one engine, a group of prompts at a time, so a noisy minute hits them all alike.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from draftwood.drafts.checkpoint import load_head
from draftwood.drafts.head import HeadDrafter
from draftwood.drafts.loader import build_engine
from draftwood.drafts.shipped import shipped_draft
from draftwood.spec.config import DEFAULT_MODEL, EngineConfig
from draftwood.spec.controller import Controller
from draftwood.spec.drafter import Drafter
from draftwood.spec.engine import Engine
from draftwood.spec.errors import UserError
from draftwood.spec.followers import Followers
from draftwood.spec.request import Request
from draftwood.spec.runner import Runner
from draftwood.spec.tokenizer import Tokenizer


def useless_head(engine: Engine) -> Drafter:
    """The shipped head with its weights shuffled: it costs the same, and knows nothing."""
    if (folder := shipped_draft(engine.model.checkpoint)) is None:
        raise UserError(f"no draft ships for {engine.config.model}")
    head = load_head(folder)
    shuffled = {name: weight[torch.randperm(len(weight))] for name, weight in head.weights.items()}
    drafter = HeadDrafter(replace(head, weights=shuffled), engine.model, engine.info.max_model_len, 4, "int8")
    drafter.model.allocate(engine.pool.size)
    return drafter


def decode(engine: Engine, runner: Runner, prompts: list[list[int]], max_tokens: int) -> Counter[str]:
    """Counts only steps without prompt rows, and stops once a quarter of the clients have finished."""
    engine.runner, engine.scheduler.release = runner, runner.followers.release
    totals: Counter[str] = Counter()
    for index, prompt in enumerate(prompts):
        engine.add(Request(id=str(index), prompt=prompt, max_tokens=max_tokens))
    while len(engine.sequences) > 0.75 * len(prompts):
        if not (stats := engine.step().stats).prompt_rows:
            microseconds = round(1e6 * sum(stats.stage_s.values()))
            totals.update(tokens=stats.tokens, us=microseconds, roots=stats.decoding, drafted=len(stats.drafted))
    for request_id in list(engine.sequences):
        engine.abort(request_id)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path, help='JSON Lines of {"messages": [...]}')
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--loads", default="1,2,4,8,16,32,64")
    parser.add_argument("--count", type=int, default=14, help="prompts at each load, or the load if that is more")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()

    tokenizer, loads = Tokenizer.load(args.model), [int(load) for load in args.loads.split(",")]
    with args.prompts.open(encoding="utf-8-sig") as lines:
        prompts = [tokenizer.encode_chat(json.loads(line)["messages"]) for line in lines]
    # Prompts come from the prefix cache after their first run, and a loose limit lets them all start together.
    settings = EngineConfig(model=args.model, quantize="int8", max_num_seqs=max(loads), max_token_latency_ms=1e6)
    engine = build_engine(settings)
    own, useless = engine.runner, useless_head(engine)

    def policy(drafters: list[Drafter], rows: int | None = None) -> Runner:
        return Runner(engine.model, Controller(Followers(drafters), own.controller.costs, rows, settings.tree_width))

    adaptive = {"controller": own, "off": policy([]), "useless": policy([useless])}
    decode(engine, adaptive["useless"], prompts[-1:], 256)  # a server learns this once, in its first seconds
    for load in loads:
        sizes = [rows for rows in (2, 3, 4, 6, 8, 12, 16, 24) if 8 <= rows * load <= max(48, 3 * load)]
        runners = adaptive | {f"{rows} rows": policy(own.followers.drafters, rows) for rows in sizes}
        totals = {name: Counter[str]() for name in runners}
        for start in range(0, max(args.count, load), load):
            group = prompts[start : start + load]
            decode(engine, own, group, 1)
            for name, runner in runners.items():
                totals[name] += decode(engine, runner, group, args.max_tokens)
        rates = (f"{name} {1e6 * total['tokens'] / total['us']:.0f}" for name, total in totals.items())
        rows = 1 + totals["controller"]["drafted"] / totals["controller"]["roots"]
        print(f"{load:2} clients, tokens/s: {', '.join(rates)}; the controller's trees had {rows:.1f} rows", flush=True)


if __name__ == "__main__":
    main()
