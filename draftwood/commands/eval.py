"""`draftwood eval`: a draft's acceptance, or a quantised model's quality."""

import argparse
import gc
import logging
from dataclasses import replace
from pathlib import Path

from draftwood.commands import measure_flags as flags
from draftwood.commands.arguments import note_flags, refuse_flags
from draftwood.commands.engine_flags import add_engine_flags, engine_settings
from draftwood.drafts.files.trained_prompts import prompt_digests, read_digests
from draftwood.evals import acceptance_report as report
from draftwood.evals.acceptance import Prompt, generate_all
from draftwood.evals.display import progress
from draftwood.evals.results import Record, check_outputs, load_result, save_result
from draftwood.spec.config import EngineConfig
from draftwood.spec.datasets.prompts import encode_prompts, read_conversations
from draftwood.spec.errors import UserError
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.spec.utils.hub import find
from draftwood.spec.utils.sources import tokenizer_source

log = logging.getLogger(__name__)

# Few sequences at once keep the pool from preempting, and already share each pass over the weights.
DEFAULTS: Record = {"tree_rows": 16, "max_num_seqs": 16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, required=True, metavar="FILE", help="in any form that distill reads")
    add("--encoding", help=flags.ENCODING_HELP)
    add("--count", type=flags.count, metavar="N", help="use only the first N prompts")
    add("--max-tokens", type=flags.count, default=128, metavar="N", help="in each answer (default: 128)")
    add("--seed", type=flags.natural, default=0)
    add("--chat-template", metavar="JINJA|FILE", help="in place of the model's own")
    flags.add_result_flags(parser)

    add = parser.add_argument_group("acceptance, with a fixed tree of --tree-rows (default: 16)").add_argument
    temperatures = flags.several(flags.number(float, lambda value: 0 <= value <= 100, "a number from 0 to 100"))
    add("--temperature", type=temperatures, action="extend", metavar="T,...", help="a run each (default: 0,0.7)")
    add("--tree-width", type=flags.count, metavar="N", help="nodes expanded at each depth; 1 drafts chains")
    add("--no-lookup", dest="lookup", action="store_false", default=None, help="measure the draft model alone")
    add("--against", metavar="DRAFT|JSON", help="compare, prompt by prompt, with another draft or a saved result")

    add = parser.add_argument_group("quality, against the unquantised model").add_argument
    add("--quality", action="store_true", help="check --quantize and --kv-cache-dtype in place of the draft")
    add("--max-kl", type=flags.not_negative, default=0.02, metavar="NATS", help="fail above this (default: 0.02)")
    add("--min-agreement", type=flags.share, metavar="SHARE", help="fail if fewer top tokens are the same")
    add("--max-perplexity-ratio", type=flags.positive, metavar="X", help="fail above this")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.quality:
        refuse_flags(args, "--plot --against --temperature", "with --quality")
        note_flags(args, "--draft --no-lookup --lookup-memory --tree-rows --tree-width", "with --quality")
    else:
        refuse_flags(args, "--max-kl --min-agreement --max-perplexity-ratio", "without --quality")
    check_outputs("quality" if args.quality else "acceptance", args.json, args.plot)
    args.temperature = args.temperature or [0.0, 0.7]
    config = EngineConfig(**DEFAULTS | engine_settings(args))
    if args.quality and (config.quantize, config.kv_cache_dtype) == ("none", "auto"):
        raise UserError("--quality compares with the unquantised model, so give --quantize or --kv-cache-dtype")
    if args.quality and config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        raise UserError("--tensor-parallel-size and --pipeline-parallel-size are for acceptance, not --quality")
    conversations = read_conversations(args.prompts, args.encoding)[: args.count]
    tokenizer = Tokenizer.load(tokenizer_source(config), args.chat_template)
    encoded = list(encode_prompts(conversations, tokenizer, config.model))
    prompts = [Prompt(tokens, conversations[index].category or "none") for index, tokens in encoded]
    prompts = list({prompt.digest: prompt for prompt in prompts}.values())  # a repeat would narrow the interval falsely
    if args.quality:
        return check_quality(config, prompts, args)
    digests = {tuple(tokens): prompt_digests(conversations[index].user_texts, tokens) for index, tokens in encoded}
    return check_acceptance(config, prompts, list(digests.values()), args)


def check_acceptance(
    config: EngineConfig, prompts: list[Prompt], digests: list[set[str]], args: argparse.Namespace
) -> int:
    baseline, seen = None, warn_of_overlap(config, digests)
    if args.against and Path(args.against).is_file():
        baseline = load_result(Path(args.against), "acceptance")
        report.check_baseline(baseline, prompts, args.temperature, args.max_tokens)
    elif args.against:
        warn_of_overlap(replace(config, draft=args.against), digests)
        baseline = measure(replace(config, draft=args.against), prompts, args)
        gc.collect()  # one model in memory at a time
    result = measure(config, prompts, args) | {"trained_prompts": seen}
    if baseline:
        report.add_baseline(result, baseline)
    if args.json:
        save_result(args.json, "acceptance", result)
    report.print_result(result)
    if args.plot:
        report.plot(result, args.plot)
    return 0


def warn_of_overlap(config: EngineConfig, prompts: list[set[str]]) -> int | None:
    """Each prompt is given as its digests. Returns how many the draft has seen, or None if it does not say."""
    from draftwood.drafts.files.card import shipped_draft  # imports torch, which --help can do without
    from draftwood.spec.models.checkpoint import Checkpoint

    source = shipped_draft(Checkpoint.from_config(config)) if config.draft == "auto" else config.draft
    if source is None or source in ("off", "lookup") or (trained := read_digests(find(source, weights=False))) is None:
        return None
    if seen := sum(not digests.isdisjoint(trained) for digests in prompts):
        message = "the draft %s was trained on %d of these %d prompts, so it will do worse than this on new ones"
        log.warning(message, config.draft, seen, len(prompts))
    return seen


def measure(config: EngineConfig, prompts: list[Prompt], args: argparse.Namespace) -> Record:
    from draftwood.build_engine import build_engine  # imports torch, which --help can do without

    engine = build_engine(config)
    prompts = fitting(prompts, engine.info.max_model_len)
    runs = []
    for temperature in args.temperature:
        answers = generate_all(engine, prompts, args.max_tokens, temperature, args.seed)
        runs.append(report.summarize(list(progress(answers, len(prompts), "answering")), temperature))
    settings = {name: getattr(config, name) for name in ("model", "quantize", "tree_rows", "tree_width")}
    return {**settings, "draft": engine.info.draft, "max_tokens": args.max_tokens, "seed": args.seed, "runs": runs}


def check_quality(config: EngineConfig, prompts: list[Prompt], args: argparse.Namespace) -> int:
    """The text is sampled from the unquantised model at temperature 1, since greedy text would flatter it."""
    from draftwood.build_engine import build_engine
    from draftwood.evals import quality
    from draftwood.spec.build import kv_cache_dtype
    from draftwood.spec.models.model import load_model
    from draftwood.spec.scheduling.page_pool import pages_for

    engine = build_engine(replace(config, quantize="none", kv_cache_dtype="auto", draft="off"))
    prompts, reference = fitting(prompts, engine.info.max_model_len), engine.model
    answers = list(progress(generate_all(engine, prompts, args.max_tokens, 1.0, args.seed), len(prompts), "answering"))
    longest = max(len(answer.prompt.tokens) + len(answer.text) for answer in answers)
    del engine
    gc.collect()
    reference.allocate(pages_for(longest))  # gives the pool's memory to the second model
    model = load_model(reference.checkpoint, reference.kernels, longest, config.quantize)
    model.allocate(pages_for(longest), kv_cache_dtype(config, model))
    parts = (quality.compare_models(reference, model, answer.prompt.tokens, answer.text) for answer in answers)
    result = {name: getattr(config, name) for name in ("model", "quantize", "kv_cache_dtype")}
    result |= quality.summarize(list(progress(parts, len(answers), "comparing")))
    result["failed"] = quality.failures(result, args.max_kl, args.min_agreement, args.max_perplexity_ratio)
    if args.json:
        save_result(args.json, "quality", result)
    quality.print_result(result)
    return 1 if result["failed"] else 0


def fitting(prompts: list[Prompt], max_model_len: int) -> list[Prompt]:
    kept = [prompt for prompt in prompts if len(prompt.tokens) < max_model_len]
    if not kept:
        raise UserError(f"every prompt is too long for the context of {max_model_len} tokens")
    if len(kept) < len(prompts):
        log.warning(
            "left out %d prompts too long for the context of %d tokens", len(prompts) - len(kept), max_model_len
        )
    return kept
