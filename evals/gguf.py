"""What serving a GGUF file costs, beside the model that it was made from.

    python -m draftwood.evals.gguf quality MODEL TEXT_FILE FILE.gguf...    # needs llama.cpp's llama-results on PATH
    python -m draftwood.evals.gguf speed MODEL PROMPTS FILE.gguf...
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from draftwood.build_engine import build_engine
from draftwood.evals.quality import CHUNK_ROWS, Divergence, answer_logits, compare_logits
from draftwood.spec.config import EngineConfig
from draftwood.spec.datasets.prompts import read_conversations
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import load_model
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels.backends import load_kernels


def llama_cpp_logits(file: str | Path, text: str, *flags: str) -> tuple[list[int], Tensor]:
    """llama.cpp's tokens for the text, and its logits after each."""
    from gguf import GGUFReader

    with tempfile.TemporaryDirectory() as folder:
        context = str(len(text.encode()) + 8)
        command = ["llama-results", "-m", str(file), "-p", text, "-o", f"{folder}/out", "-c", context, "-b", context]
        done = subprocess.run([*command, "--no-escape", "--no-warmup", "-fit", "off", *flags], capture_output=True)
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
    """The engines take turns at each prompt, from its first token on."""
    models = {args.model: "int8"} | dict.fromkeys(args.files, "none")
    engines = {
        name: build_engine(EngineConfig(model=name, quantize=own, draft=args.draft, threads=args.threads))
        for name, own in models.items()
    }
    tokenizer, seconds = engines[args.model].model.checkpoint.tokenizer, dict.fromkeys(engines, 0.0)
    for index, conversation in enumerate(conversations := read_conversations(args.text)[: args.count]):
        for name in list(engines)[:: -1 if index % 2 else 1]:
            prompt, greedy = conversation.encode(tokenizer), SamplingParams(temperature=0)
            request = Request(id="", prompt=prompt, max_tokens=args.max_tokens + 1, ignore_eos=True, sampling=greedy)
            times = [time.perf_counter() for _ in engines[name].run([request])]
            seconds[name] += times[-1] - times[0]
    for name, own in seconds.items():
        rate = len(conversations) * args.max_tokens / own
        print(f"{name}: {rate:.1f} tokens/s, {seconds[args.model] / own:.3f} times the original's at int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("quality", "speed"))
    parser.add_argument("model", help="the original")
    parser.add_argument("text", help="plain text for quality, and prompts for speed")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rows", default="16", help="that llama.cpp computes at a time")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args()
    with torch.inference_mode():
        (quality if args.measure == "quality" else speed)(args)


if __name__ == "__main__":
    main()
