"""What serving a GGUF file costs, beside the model that it was made from.

python -m draftwood.evals.gguf quality MODEL TEXT_FILE FILE.gguf...    # needs llama.cpp's llama-results on PATH
python -m draftwood.evals.gguf speed MODEL PROMPTS FILE.gguf...
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from draftwood.build_engine import build_engine
from draftwood.evals.policies import Policy, race
from draftwood.evals.quality import CHUNK_ROWS, Divergence, answer_logits, compare_logits
from draftwood.spec.config import EngineConfig
from draftwood.spec.datasets.prompts import read_conversations
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import load_model
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.verify_kernels.backends import load_kernels


def llama_cpp_logits(file: str | Path, text: str, *flags: str) -> tuple[list[int], Tensor]:
    """llama.cpp's tokens for the text, and its logits after each."""
    from gguf import GGUFReader

    with tempfile.TemporaryDirectory() as folder:
        context = str(len(text.encode()) + 8)
        command = ["llama-results", "-m", str(file), "-p", text, "-o", f"{folder}/out", "-c", context, "-b", context]
        done = subprocess.run([*command, "--no-escape", *flags], capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace")[-2000:])
        tokens, logits = (torch.tensor(tensor.data) for tensor in GGUFReader(f"{folder}/out").tensors)
    return tokens.tolist(), logits.view(len(tokens), -1)


def our_logits(name: str, tokens: list[int], dtype: torch.dtype | None, threads: int) -> Iterator[Tensor]:
    checkpoint = Checkpoint.open(name)
    kernels = load_kernels("cpu", "cpu", dtype or checkpoint.architecture.dtype, threads)
    model = load_model(checkpoint, kernels, len(tokens))
    model.allocate(pages_for(len(tokens)), kernels.quickest_kv_dtype)
    return answer_logits(model, tokens[:1], [*tokens[1:], 0])


def quality(args: argparse.Namespace) -> None:
    """From 32 rows on, a build of llama.cpp with BLAS widens weights to floats, as it does not when it decodes."""
    reference: list[Tensor] = []
    for file in args.files:
        tokens, theirs = llama_cpp_logits(file, Path(args.text).read_text(), "-t", str(args.threads), "-ub", args.rows)
        reference = reference or list(our_logits(args.model, tokens, torch.float32, args.threads))
        sides = {"llama.cpp": iter(theirs.split(CHUNK_ROWS)), "draftwood": our_logits(file, tokens, None, args.threads)}
        kls = []
        for side, chunks in sides.items():
            pairs = zip(reference, chunks, strict=True)
            total = Divergence.total(compare_logits(expected, own, [0] * len(own)) for expected, own in pairs)
            kls.append(total.kl / total.positions)
            print(f"{file}, {side}: KL {kls[-1]:.4f}, same top token {total.same_top / total.positions:.1%}")
        print(f"{file}: {kls[1] / kls[0]:.2f} times llama.cpp's KL, over {len(tokens)} positions", flush=True)


def speed(args: argparse.Namespace) -> None:
    """The engines take turns step by step, with one client each."""
    settings = EngineConfig(draft=args.draft, threads=args.threads, kv_cache_gb=0.25)
    models = {args.model: "int8"} | dict.fromkeys(args.files, "none")
    sides = {name: Policy(build_engine(replace(settings, model=name, quantize=own))) for name, own in models.items()}
    tokenizer = Tokenizer.load(args.model)
    for conversation in read_conversations(args.text)[: args.count]:
        race(list(sides.values()), [conversation.encode(tokenizer)], args.max_tokens)
    rates = {name: side.totals["tokens"] / side.totals["us"] for name, side in sides.items()}
    for name, side in sides.items():
        print(f"{name}: {side.describe()}, {rates[name] / rates[args.model]:.3f} times the original's rate at int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("quality", "speed"))
    parser.add_argument("model", help="the original")
    parser.add_argument("text", help="plain text for quality, and prompts for speed")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rows", default="16", help="that llama.cpp computes at a time")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args()
    with torch.inference_mode():
        (quality if args.measure == "quality" else speed)(args)


if __name__ == "__main__":
    main()
