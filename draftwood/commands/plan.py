"""`draftwood plan`: the stages or ranks that a model needs, or the replicas and cost of a target rate."""

import argparse
from pathlib import Path

from draftwood.commands import measure_flags as flags
from draftwood.commands.arguments import given_values, refuse_flags
from draftwood.commands.engine_flags import readable_int
from draftwood.evals.capacity import project
from draftwood.evals.display import print_table
from draftwood.evals.load.summary import Limits
from draftwood.evals.results import Record, check_outputs, load_result, save_result
from draftwood.server.cluster.settings import ClusterConfig
from draftwood.spec.config import CHOICES
from draftwood.spec.errors import UserError

MEMORY_FLAGS = "--device --quantize --kv-cache-dtype --max-model-len --max-num-seqs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", metavar="RESULT|MODEL", help="written by bench --json, or with --memory-gb a model")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--memory-gb", type=flags.positive, metavar="N", help="ask how many machines or GPUs of this size it needs")
    add("--rate", type=flags.positive, help="the target, in requests a second")
    add("--tokens-per-second", type=flags.positive, metavar="N", help="the target, in output tokens a second")
    add("--replicas", type=flags.count, metavar="N", help="ask what this many replicas would serve")
    add = parser.add_argument
    add("--utilization", type=flags.share, default=0.8, metavar="SHARE", help="of capacity to plan on (default: 0.8)")
    add("--measured-replicas", type=flags.count, default=1, metavar="N", help="behind the URL that bench measured")
    add("--hourly-price", type=flags.not_negative, metavar="PRICE", help="of one replica (default: from the result)")
    pooled = "as for serve: the shortest prompt that goes to a prefill pool (default: %(default)s)"
    add("--prefill-min-tokens", type=flags.count, default=ClusterConfig.prefill_min_tokens, metavar="N", help=pooled)
    flags.add_limit_flags(parser)
    flags.add_result_flags(parser, plot=False)
    add = parser.add_argument_group("with --memory-gb").add_argument
    add("--device", default="cpu", choices=("cpu", "cuda"), help="whose memory it is (default: cpu)")
    add("--quantize", default="none", choices=CHOICES["quantize"], help="as for serve")
    add("--kv-cache-dtype", default="auto", choices=CHOICES["kv_cache_dtype"], help="as for serve")
    add("--max-model-len", type=readable_int, metavar="N", help="the context of each request (default: the model's)")
    add("--max-num-seqs", type=flags.count, default=1, metavar="N", help="requests of that length at once (default: 1)")


def run(args: argparse.Namespace) -> None:
    check_outputs("plan", args.json)
    plan = plan_memory(args) if args.memory_gb else plan_fleet(args)
    if args.json:
        save_result(args.json, "plan", plan)


def plan_memory(args: argparse.Namespace) -> Record:
    from draftwood.evals.memory import Sizer, fewest, read_model
    from draftwood.spec.config import GB

    others = {flag for flag in args.flags if flag not in f"{MEMORY_FLAGS} --memory-gb --json --log-level".split()}
    refuse_flags(args, " ".join(others), "with --memory-gb")
    shape, bits = read_model(args.subject, args.quantize)
    if not 0 < (context := args.max_model_len or shape.max_positions) <= shape.max_positions:
        raise UserError(f"--max-model-len must be from 1 to {shape.max_positions} for {args.subject}, not {context}")
    kv_bytes = {"auto": shape.dtype.itemsize, "int16": 2}.get(args.kv_cache_dtype, 1)
    sizer, memory = Sizer(shape, bits, args.device, kv_bytes, args.max_num_seqs, context), args.memory_gb * GB
    sizes = {"weights_gb": sizer.weights_bytes(shape, True) / GB, "pool_gb": sizer.pool_bytes(shape) / GB}
    stages, ranks = fewest(sizer.stages, memory), fewest(sizer.ranks, memory)
    rows = [("weights and a draft", f"{sizes['weights_gb']:,.1f} GB")]
    rows.append((f"KV pool for {args.max_num_seqs:,} x {context:,} tokens", f"{sizes['pool_gb']:,.1f} GB"))
    if stages and stages["count"] == 1:
        rows.append(("it fits whole", f"in {stages['each_gb']:,.1f} GB"))
    else:
        for flag, own in (("--pipeline-parallel-size", stages), ("--tensor-parallel-size", ranks)):
            rows.append((flag, f"{own['count']}, of up to {own['each_gb']:,.1f} GB each" if own else "none is enough"))
    print_table([f"An estimate for {args.memory_gb:g} GB", args.subject], rows)
    return {"model": args.subject, "memory_gb": args.memory_gb, **sizes, "stages": stages, "ranks": ranks}


def plan_fleet(args: argparse.Namespace) -> Record:
    refuse_flags(args, MEMORY_FLAGS, "without --memory-gb")
    bench = load_result(Path(args.subject), "bench")
    try:
        price = args.hourly_price
        if price is None and bench["hourly_price"] is not None:
            price = bench["hourly_price"] / args.measured_replicas
        plan = project(
            bench,
            Limits(**bench["limits"] | given_values(args, Limits._fields)),
            rate=args.rate,
            tokens_per_s=args.tokens_per_second,
            replicas=args.replicas,
            measured_replicas=args.measured_replicas,
            utilization=args.utilization,
            hourly_price=price,
            prefill_min_tokens=args.prefill_min_tokens,
        )
    except (LookupError, TypeError, ArithmeticError) as error:
        raise UserError(f"{args.subject} is not a whole bench result: {error!r}") from None
    print_plan(plan)
    return plan


def print_plan(plan: Record) -> None:
    rows = [
        ("requests/s", f"{plan['requests_per_s']:,.2f}"),
        ("output tokens/s", f"{plan['output_tokens_per_s']:,.1f}"),
        ("replicas", f"{plan['replicas']:,}"),
        ("their capacity, output tokens/s", f"{plan['capacity_tokens_per_s']:,.1f}"),
    ]
    if pools := plan["pools"]:
        rows.append(("prefill to decode", f"{pools['ratio']:.2f} to 1"))
        rows.append(("as separate pools", f"{pools['prefill']:,} prefill, {pools['decode']:,} decode"))
    if plan["hourly_cost"] is not None:
        rows.append(("cost an hour", f"{plan['hourly_cost']:,.2f}"))
        rows.append(("cost per million output tokens", f"{plan['cost_per_million_output_tokens']:.4g}"))
    print_table(["A projection, not a measurement", str(plan["model"])], rows)
    print("It assumes:", *plan["assumptions"], sep="\n- ")
