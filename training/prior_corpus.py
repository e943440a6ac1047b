"""Make the text whose n-grams lookup drafts from.

usage: python -m draftwood.training.prior_corpus PROMPTS... --out drafts/model_free/prior.jsonl.xz

A row that has an answer gives that answer, and --model answers the others. No prompt goes into the text.
"""

import argparse
import json
import lzma
import random
import re
from collections.abc import Iterator
from pathlib import Path

from draftwood.build_engine import build_engine
from draftwood.spec.config import DEFAULT_MODEL, EngineConfig
from draftwood.spec.datasets.conversation import Conversation
from draftwood.spec.datasets.prompts import encode_prompts, read_conversations
from draftwood.spec.errors import UserError
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request

MOST_BYTES = 2_000_000
COPIED_WORDS, REPEATED_WORDS = 8, 14  # in a run that is cut out: one from the prompt, and one from the answer itself
LEAST_KEPT_SHARE = 0.6


def own_text(answer: str, prompt: str) -> str:
    """The answer without what it copies or repeats, or nothing if that is much of it."""
    pieces = re.findall(r"\s*\w+|\s*[^\w\s]+", answer)
    places = [at for at, piece in enumerate(pieces) if piece[-1].isalnum()]
    words, cut = [pieces[at].strip().lower() for at in places], set[int]()
    copied, seen = set(runs(re.findall(r"\w+", prompt.lower()), COPIED_WORDS)), set[tuple[str, ...]]()
    for at, run in enumerate(runs(words, COPIED_WORDS)):
        if run in copied:
            cut.update(range(places[at], places[at + COPIED_WORDS - 1] + 1))
    for at, run in enumerate(runs(words, REPEATED_WORDS)):
        if run in seen:
            cut.update(range(places[at], places[at + REPEATED_WORDS - 1] + 1))
        seen.add(run)
    text = "".join(piece for at, piece in enumerate(pieces) if at not in cut)
    return text if len(text) >= LEAST_KEPT_SHARE * len(answer.rstrip()) else ""


def runs(words: list[str], size: int) -> Iterator[tuple[str, ...]]:
    return (tuple(words[at : at + size]) for at in range(len(words) - size + 1))


def answers(conversations: list[Conversation], model: str, max_tokens: int) -> Iterator[tuple[Conversation, str]]:
    yield from ((conversation, conversation.answer) for conversation in conversations if conversation.answer)
    if unanswered := [conversation for conversation in conversations if not conversation.answer]:
        engine = build_engine(EngineConfig(model=model, quantize="int8", draft="off", max_token_latency_ms=1e6))
        tokenizer = engine.model.checkpoint.tokenizer
        requests = (
            Request(
                id=str(index),
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=SamplingParams(temperature=0.4, min_p=0.1, seed=index),  # small models loop when greedy
            )
            for index, prompt in encode_prompts(unanswered, tokenizer, model)
            if len(prompt) < engine.info.max_model_len
        )
        for output in engine.run(requests):
            yield unanswered[int(output.request_id)], tokenizer.decode(output.tokens)


def pack(texts: list[str]) -> bytes:
    """In a fixed random order, so that any first part is a fair sample."""
    texts = sorted(set(texts) - {""})
    random.Random(0).shuffle(texts)
    lines = "".join(json.dumps(text, ensure_ascii=False) + "\n" for text in texts)
    packed = lzma.compress(lines.encode(), preset=6 | lzma.PRESET_EXTREME)
    if len(packed) > MOST_BYTES:
        raise UserError(f"the text packs into {len(packed)} bytes, and the most is {MOST_BYTES}; give fewer prompts")
    return packed


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="+", help="in any form that distill reads")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args(argv)

    conversations = [conversation for path in args.prompts for conversation in read_conversations(path)]
    texts = [
        own_text(answer, "\n".join(message["content"] or "" for message in conversation.messages))
        for conversation, answer in answers(conversations, args.model, args.max_tokens)
    ]
    size = args.out.write_bytes(pack(texts))
    print(f"{sum(map(bool, texts))} of {len(texts)} answers, {sum(map(len, texts))} characters, {size} bytes")


if __name__ == "__main__":
    main()
