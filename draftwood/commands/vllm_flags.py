"""vLLM's flags, so that its command lines and config files start this server. docs/vllm.md lists them.

Each is honoured by setting our own flags as it is parsed, or noted as needless, or refused with what to use.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from draftwood.commands.arguments import json_object
from draftwood.commands.engine_flags import readable_int
from draftwood.spec.config import CHOICES
from draftwood.spec.errors import UserError
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import MAX_LOGPROBS
from draftwood.spec.utils.hub import at_revision

Settings = dict[str, Any]

BY_TEMPLATE = "tool calls and reasoning are always parsed, in the format of the model's chat template"
OWN_KERNELS = "draftwood picks its own kernels and graphs"
OWN_TREES = "the controller sizes each step's tree; --tree-rows fixes a size"
TEXT_ONLY = "only text is served"
ONE_LINE = "the log has one line a request, and never a prompt"

# A name that ends in "=" takes a value.
NEEDLESS = {
    "--enable-auto-tool-choice --tool-call-parser= --reasoning-parser= --enable-reasoning": BY_TEMPLATE,
    "--chat-template-content-format=": "templates always get a message's content as text",
    "--enable-prefix-caching --prefix-caching-hash-algo=": "the prefix cache is always on",
    "--enable-chunked-prefill --no-enable-chunked-prefill": "prompts are always computed in chunks",
    "--trust-remote-code --no-trust-remote-code": "a checkpoint's own code never runs",
    "--seed=": "each request has a seed of its own, which it may set",
    "--swap-space=": "a preempted request is recomputed, not swapped out",
    "--max-cpu-loras= --lora-extra-vocab-size=": "every adapter is loaded at start-up, and stays loaded",
    "--fully-sharded-loras --no-fully-sharded-loras": "each tensor rank holds its own part of an adapter",
    "--block-size=": "the page size is fixed",
    "--scheduling-policy=": "requests go by priority, and then by arrival",
    "--num-speculative-tokens=": OWN_TREES,
    "--compilation-config= -O= -cc= --max-seq-len-to-capture= --max-cudagraph-capture-size=": OWN_KERNELS,
    "--attention-backend= --disable-custom-all-reduce --no-enforce-eager": OWN_KERNELS,
    "--async-scheduling --no-async-scheduling --num-scheduler-steps= --distributed-executor-backend=": OWN_KERNELS,
    "--guided-decoding-backend= --structured-outputs-config=": "llguidance enforces every grammar",
    "--limit-mm-per-prompt= --language-model-only --mm-encoder-tp-mode= --mm-processor-cache-gb=": TEXT_ONLY,
    "--disable-log-requests --no-enable-log-requests --enable-log-requests --max-log-len=": ONE_LINE,
    "--disable-log-stats --uvicorn-log-level= --disable-uvicorn-access-log": ONE_LINE,
    "--enable-prompt-tokens-details --enable-request-id-headers": "cached tokens and request ids are always reported",
}
REFUSED = {
    "--no-enable-prefix-caching": "the cache changes no token; to keep requests apart, give each a cache_salt",
    "--ssl-keyfile= --ssl-certfile= --ssl-ca-certs= --root-path= --uds= --middleware=": "use a proxy such as nginx",
    "--allow-credentials": "the key travels in a header, so --allowed-origins is enough",
    "--download-dir=": "set HF_HUB_CACHE",
    "--hf-token=": "set HF_TOKEN",
    "--hf-overrides= --rope-scaling= --rope-theta=": "edit config.json in a copy of the model's folder",
    "--tokenizer-revision=": "use --tokenizer NAME@REVISION",
    "--enable-expert-parallel": "use --tensor-parallel-size",
    "--kv-transfer-config=": "use --prefill-replicas",
    "--otlp-traces-endpoint=": "use /metrics, and the log's line for each request",
}
# The values that ask for what draftwood does anyway, and what to use in place of any other.
ONLY = {
    "--lora-dtype": (("auto",), "use --dtype, which adapters follow"),
    "--cpu-offload-gb": (("0", "0.0"), "use --quantize, or --tensor-parallel-size"),
    "--api-server-count": (("1",), "run several servers behind a gateway"),
    "--load-format": (("auto", "safetensors"), "use a checkpoint in transformers' format"),
    "--config-format --tokenizer-mode": (("auto", "hf"), "use a checkpoint in transformers' format"),
    "--task --runner": (("auto", "generate"), "only generation is served"),
}
STORED_FORMATS = ("awq", "compressed-tensors", "gptq", "modelopt", "mxfp4")  # also with a kernel's name after them
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Translate(argparse.Action):
    """`const` maps the flag's value to our settings. Its "note" goes to the log, and a `UserError` refuses it."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        try:
            settings = dict(self.const(value))
        except (UserError, argparse.ArgumentTypeError) as error:
            raise UserError(f"{flag}: {error}") from None
        if note := settings.pop("note", None):
            args.notes = [*args.notes, f"{flag}: {note}"]
        for name, setting in settings.items():
            setattr(args, name, setting)


def add_vllm_flag(parser: argparse.ArgumentParser, names: str, translate: Callable[[Any], Settings]) -> None:
    for name in names.split():
        nargs, hidden = None if name.endswith("=") else 0, argparse.SUPPRESS
        parser.add_argument(
            name.rstrip("="), action=Translate, const=translate, nargs=nargs, default=hidden, help=hidden
        )


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    add = partial(add_vllm_flag, parser)
    parser.epilog = "vLLM's flags are understood too: each is honoured, noted as needless, or refused with what to use."
    parser.set_defaults(notes=[], max_step_rows=None, sampling_defaults=None)
    add("--enforce-eager", lambda _: {"eager": True})
    add("--quantization= -q=", quantization)
    add("--data-parallel-size= -dp=", lambda value: {"replicas": readable_int(value)})
    add("--max-num-batched-tokens=", lambda value: {"max_step_rows": readable_int(value)})
    add("--kv-cache-memory-bytes=", lambda value: {"kv_cache_gb": readable_int(value) / 2**30})
    add("--speculative-config= -sc=", speculation)
    add("--speculative-model=", lambda value: speculation(json.dumps({"model": value})))
    add("--max-logprobs=", max_logprobs)
    add("--override-generation-config=", sampling_defaults)
    for names, reason in NEEDLESS.items():
        add(names, partial(needless, reason))
    for names, advice in REFUSED.items():
        add(names, partial(refuse, advice))
    for names, (values, advice) in ONLY.items():
        add(" ".join(f"{name}=" for name in names.split()), partial(only, values, advice))


def needless(reason: str, value: object) -> Settings:
    return {"note": f"needless, since {reason}"}


def refuse(advice: str, value: object = None) -> NoReturn:
    raise UserError(f"not supported; {advice}")


def only(values: tuple[str, ...], advice: str, value: str) -> Settings:
    return needless("draftwood does that anyway", value) if value in values else refuse(advice)


def max_logprobs(value: str) -> Settings:
    limit = f"a request may always ask for up to {MAX_LOGPROBS} alternatives"
    return needless(limit, value) if 0 <= readable_int(value) <= MAX_LOGPROBS else refuse(limit)


def quantization(value: str) -> Settings:
    if value.lower().startswith(STORED_FORMATS):
        return needless("a checkpoint's config.json says how it is quantised", value)
    if value.lower() not in CHOICES["quantize"]:
        refuse("serve the unquantised checkpoint with --quantize int8, int4 or fp8")
    return {"quantize": value.lower()}


def speculation(value: str) -> Settings:
    """What names the drafter is honoured. The rest sizes its drafts, which changes no token."""
    fields = json_object(value)
    method, model = fields.pop("method", None), fields.pop("model", None)
    if method in ("ngram", "suffix") or model in ("ngram", "[ngram]"):
        if model not in (None, "ngram", "[ngram]", "suffix"):
            raise UserError(f"the method {method} takes no model")
        draft = "lookup"
    elif str(method).endswith("mtp") and not model:
        draft = "auto"
    elif method not in (None, "eagle3", "dflash", "dspark", "draft_model"):
        refuse("use the method eagle3, dflash, dspark, mtp, draft_model or ngram; `draftwood distill` makes a draft")
    elif isinstance(model, str) and model:
        draft = at_revision(model, fields.pop("revision", None))
    else:
        raise UserError('name the draft in "model"')
    return {"draft": draft, "note": fields and f"{', '.join(fields)} ignored, since {OWN_TREES}"}


def sampling_defaults(value: str) -> Settings:
    fields = json_object(value)
    if not fields.keys() <= set(SAMPLING_DEFAULTS):
        refuse(f"it may set {', '.join(SAMPLING_DEFAULTS)}, and requests set the rest")
    try:
        defaults: Settings = {name: float(number) for name, number in fields.items()}
        if "top_k" in defaults:
            defaults["top_k"] = max(0, int(defaults["top_k"]))
    except (TypeError, ValueError, OverflowError):
        raise UserError("expected numbers") from None
    SamplingParams(**defaults)  # checks their ranges
    return {"sampling_defaults": defaults}
