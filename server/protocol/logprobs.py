"""The three spellings of logprobs: OpenAI's for chat, OpenAI's for completions, and vLLM's for prompts."""

from collections.abc import Sequence

from draftwood.server.protocol.base import Json
from draftwood.server.protocol.choice import Choice, Progress
from draftwood.spec.outputs import Logprobs
from draftwood.spec.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no infinity


def spell(tokenizer: Tokenizer, token: int) -> str:
    """A part of a character is spelled as OpenAI does, which keeps such tokens apart as keys."""
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def chat_logprobs(choice: Choice, progress: Progress) -> Json:
    """One entry for each billed token. `bytes` is what it adds to the text, which for an EOS is nothing."""
    tokenizer, hidden = choice.detokenizer.tokenizer, choice.detokenizer.hidden_tokens

    def entry(token: int, logprob: float) -> Json:
        raw = b"" if token in hidden else tokenizer.token_bytes(token)
        return {"token": spell(tokenizer, token), "logprob": max(logprob, FLOOR), "bytes": list(raw)}

    content = [
        entry(token, found.logprob) | {"top_logprobs": [entry(*pair) for pair in found.top[: choice.request.logprobs]]}
        for token, found in zip(progress.tokens, progress.logprobs, strict=True)
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokenizer: Tokenizer, tokens: list[int], logprobs: Sequence[Logprobs | None], count: int, offsets: list[int]
) -> Json:
    """A prompt's first token has None, since nothing predicts it."""

    def top(token: int, found: Logprobs) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for other, logprob in [*found.top[:count], (token, found.logprob)]:
            by_text.setdefault(spell(tokenizer, other), max(logprob, FLOOR))  # of two that look alike, the likelier
        return by_text

    return {
        "tokens": [spell(tokenizer, token) for token in tokens],
        "token_logprobs": [found and max(found.logprob, FLOOR) for found in logprobs],
        "top_logprobs": [found and top(token, found) for token, found in zip(tokens, logprobs, strict=True)],
        "text_offset": offsets,
    }


def prompt_logprobs(choice: Choice, progress: Progress, count: int) -> list[Json | None]:
    """A prompt's token that is not among the alternatives has no known rank."""
    tokenizer = choice.detokenizer.tokenizer

    def position(token: int, found: Logprobs) -> Json:
        ranks = {other: rank for rank, (other, _) in enumerate(found.top, 1)}
        return {
            str(other): {
                "logprob": max(logprob, FLOOR),
                "rank": ranks.get(other),
                "decoded_token": spell(tokenizer, other),
            }
            for other, logprob in [(token, found.logprob), *found.top[:count]]
        }

    return [None, *map(position, choice.request.prompt[1:], progress.prompt_logprobs or [])]
