"""Decoding speed under the controller, fixed trees, no draft and a useless draft, at several loads, on a CPU.

usage: python -m draftwood.evals.policies PROMPTS [--loads 1,8,32]

Each policy has an engine of its own over one model and one KV pool. They answer the same prompts side by side, taking
turns by the step, so a noisy second hits them all alike.
"""

import argparse
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field, replace

import torch

from draftwood.build_engine import build_engine, lookup_drafter
from draftwood.drafts.eagle3.checkpoint import Eagle3Checkpoint, load_head
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.files.card import shipped_draft
from draftwood.spec.config import DEFAULT_MODEL, EngineConfig
from draftwood.spec.datasets.prompts import read_conversations
from draftwood.spec.engine import Engine
from draftwood.spec.errors import UserError
from draftwood.spec.runners.eager import EagerRunner
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from draftwood.spec.speculation.controller import Controller
from draftwood.spec.speculation.drafter import Drafter
from draftwood.spec.speculation.drafter_set import DrafterSet
from draftwood.spec.speculation.model_drafter import ModelDrafter
from draftwood.spec.text.tokenizer import Tokenizer

FIXED_ROWS = (2, 3, 4, 5, 6, 8, 12, 16, 24)
GREEDY = SamplingParams()


@dataclass
class Policy:
    engine: Engine
    totals: Counter[str] = field(default_factory=Counter)

    @classmethod
    def beside(cls, own: Engine, drafters: list[Drafter], rows: int | None = None) -> "Policy":
        costs = deepcopy(own.runner.controller.costs)
        controller = Controller(DrafterSet(drafters), costs, rows, own.config.tree_width)
        engine = Engine(own.config, own.info, EagerRunner(own.model, controller))
        engine.pool = engine.scheduler.pool = own.pool
        return cls(engine)

    def step(self) -> int:
        """Returns the tokens decoded. Only steps without prompt rows count towards the totals."""
        if not (stats := self.engine.step().stats).prompt_rows:
            microseconds = round(1e6 * sum(stats.stage_s.values()))
            self.totals.update(tokens=stats.tokens, us=microseconds, roots=stats.decoding, drafted=len(stats.drafted))
            self.totals.update(draft_us=round(1e6 * stats.stage_s["draft"]))
        return stats.tokens

    @property
    def rate(self) -> float:
        return 1e6 * self.totals["tokens"] / self.totals["us"]

    @property
    def draft_ms(self) -> float:
        """For one sequence in one step."""
        return self.totals["draft_us"] / self.totals["roots"] / 1e3

    def describe(self) -> str:
        tokens, roots, drafted = (self.totals[name] for name in ("tokens", "roots", "drafted"))
        return f"{self.rate:6.1f} tokens/s, {1 + drafted / roots:4.1f} rows, {tokens / roots:4.2f} tokens a step"


def useless_head(engine: Engine, head: Eagle3Checkpoint) -> Drafter:
    """The head with its weights shuffled: it costs the same, and knows nothing."""
    shuffled = {name: weight[torch.randperm(len(weight))] for name, weight in head.weights.items()}
    model = Eagle3Model(replace(head, weights=shuffled), engine.model, engine.info.max_model_len, "int8")
    model.allocate(engine.pool.size)
    return ModelDrafter(model, engine.config.tree_width)


def usual_drafters(engine: Engine) -> list[Drafter]:
    """New drafters around the engine's own head, so that they find its keys in the pages of cached prompts."""
    assert engine.draft
    return [lookup_drafter(engine.model), ModelDrafter(engine.draft, engine.config.tree_width)]


def race(policies: list[Policy], prompts: list[list[int]], max_tokens: int, sampling: SamplingParams = GREEDY) -> None:
    """The one that is furthest behind takes the next step. Each stops once a quarter of its clients have finished."""
    for policy in policies:
        for index, prompt in enumerate(prompts):
            policy.engine.add(Request(id=str(index), prompt=prompt, max_tokens=max_tokens, sampling=sampling))
    decoded = dict.fromkeys(range(len(policies)), 0)
    while decoded:
        index = min(decoded, key=decoded.__getitem__)
        decoded[index] += policies[index].step()
        if len((engine := policies[index].engine).sequences) <= 0.75 * len(prompts):
            del decoded[index]
            for request_id in list(engine.sequences):
                engine.abort(request_id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", help="in any form that distill reads")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--loads", default="1,2,4,8,16,32,64")
    parser.add_argument("--count", type=int, default=14, help="prompts at each load, or the load if that is more")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--kv-cache-gb", type=float, default=4)
    args = parser.parse_args()

    tokenizer, loads = Tokenizer.load(args.model), [int(load) for load in args.loads.split(",")]
    prompts = [conversation.encode(tokenizer) for conversation in read_conversations(args.prompts)]
    # Prompts come from the prefix cache after their first run, and a loose limit lets them all start together.
    settings = EngineConfig(model=args.model, quantize="int8", max_num_seqs=max(loads), max_token_latency_ms=1e6)
    own = build_engine(replace(settings, kv_cache_gb=args.kv_cache_gb))
    if (folder := shipped_draft(own.model.checkpoint)) is None:
        raise UserError(f"no draft ships for {args.model}")
    head = load_head(folder)
    policies = {
        "controller": Policy.beside(own, usual_drafters(own)),
        "off": Policy.beside(own, []),
        "useless draft": Policy.beside(own, [useless_head(own, head)]),
        "lookup alone": Policy.beside(own, [lookup_drafter(own.model)]),
    }
    race(list(policies.values()), prompts[-1:], 256)  # a server learns its drafters once, in its first seconds
    for load in loads:
        sizes = [rows for rows in FIXED_ROWS if rows == 2 or rows * load <= (16 if load == 1 else 48)]
        rivals = policies | {f"{rows} rows": Policy.beside(own, usual_drafters(own), rows) for rows in sizes}
        for policy in rivals.values():
            policy.totals.clear()
        for start in range(0, max(args.count, load), load):
            group = prompts[start : start + load]
            race([Policy(own)], group, 1)
            race(list(rivals.values()), group, args.max_tokens)
        for name, policy in rivals.items():
            print(f"{load:2} clients, {name:13} {policy.describe()}", flush=True)


if __name__ == "__main__":
    main()
