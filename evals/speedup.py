"""One client's decoding speed with no draft, with lookup, and with the model's own draft, on a CPU.

usage: python -m draftwood.evals.speedup PROMPTS [--model MODEL] [--temperature 2] [--prior-costs]

The model is loaded once. The policies answer each prompt side by side and take turns by the step, so a noisy second
hits them all alike. They write the same tokens, and the wait for the first is left out.
"""

import argparse
import time
import tracemalloc

from draftwood.build_engine import build_engine, lookup_drafter
from draftwood.drafts.model_free.lookup import LookupDrafter
from draftwood.drafts.model_free.ngram import NgramDrafter
from draftwood.evals.policies import Policy, race, usual_drafters
from draftwood.spec.config import DEFAULT_MODEL, EngineConfig
from draftwood.spec.datasets.prompts import read_conversations
from draftwood.spec.engine import Engine
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.speculation.drafter import Drafter


def compare(own: Engine, policies: dict[str, Policy], prompts: list[list[int]], args: argparse.Namespace) -> int:
    """Returns how many prompts there was time for. The first only warms the policies up, as a server's first does."""
    deadline_s = time.monotonic() + args.seconds
    for done, prompt in enumerate(prompts):
        race([Policy(own)], [prompt], 1)  # from here on it comes from the prefix cache
        sampling = SamplingParams(temperature=args.temperature, seed=done)
        race(list(policies.values()), [prompt], args.max_tokens, sampling)
        for policy in () if done else policies.values():
            policy.totals.clear()
        if done and time.monotonic() > deadline_s:
            return done
    return len(prompts) - 1


def prior_start(own: Engine) -> str:
    """The engine has filled the cache, so this is a second start."""
    start_s = time.perf_counter()
    lookup_drafter(own.model)
    took_s = time.perf_counter() - start_s
    tracemalloc.start()
    lookup_drafter(own.model)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{took_s:.3f} s of a second start, {peak_bytes / 1e6:.1f} MB"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", help="in any form that distill reads")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seconds", type=float, default=150, help="no prompt is started after this long")
    parser.add_argument("--prior-costs", action="store_true", help="compare lookup with itself without the prior")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--pipeline-parallel-size", "-pp", type=int, default=1)
    parser.add_argument("--ray-address", help="to place the stages on a cluster's machines")
    args = parser.parse_args(argv)

    conversations = read_conversations(args.prompts)
    draft = "lookup" if args.prior_costs else args.draft
    settings = {name: getattr(args, name) for name in ("model", "threads", "pipeline_parallel_size", "ray_address")}
    own = build_engine(EngineConfig(**settings, draft=draft, quantize="int8", max_num_seqs=1))
    prompts = [conversation.encode(own.model.checkpoint.tokenizer) for conversation in conversations]
    baselines: dict[str, list[Drafter]] = {"off": []}
    if args.prior_costs:
        baselines = {"copying": [NgramDrafter()], "recycling": [LookupDrafter()]}
    policies = {name: Policy.beside(own, drafters) for name, drafters in baselines.items()}
    policies["lookup"] = Policy.beside(own, [lookup_drafter(own.model)])
    if own.draft:
        policies["draft"] = Policy.beside(own, usual_drafters(own))
    count = compare(own, policies, prompts if len(prompts) > 1 else prompts * 2, args)

    first = next(iter(policies.values()))
    print(f"{args.model} on {own.info.backend}, {count} prompts")
    for name, policy in policies.items():
        print(f"{name:10}{policy.rate / first.rate:6.3f} times, {policy.describe()}, {policy.draft_ms:.3f} ms drafting")
    if args.prior_costs:
        own_ms, both_ms = (policies["lookup"].draft_ms - policies[name].draft_ms for name in ("recycling", "copying"))
        print(f"The prior costs {prior_start(own)}, and {own_ms:.3f} ms a step, or {both_ms:.3f} with recycling")


if __name__ == "__main__":
    main()
