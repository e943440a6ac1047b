"""/v1/completions."""

from typing import cast

from draftwood.server.protocol.base import Json, OpenAIFormat
from draftwood.server.protocol.bodies import CompletionBody
from draftwood.server.protocol.choice import Choice, Progress
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.server.protocol.limits import MAX_CHOICES
from draftwood.server.protocol.logprobs import completion_logprobs, prompt_logprobs
from draftwood.server.tools import response_grammar
from draftwood.spec.errors import RequestError
from draftwood.spec.outputs import Logprobs

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionFormat(OpenAIFormat[CompletionBody]):
    id_prefix, whole_object, frame_object = "cmpl", "text_completion", "text_completion"

    def translate(self, processor: InputProcessor) -> list[Choice]:
        body = self.body
        self._prompts = split_prompts(body.prompt)
        if len(self._prompts) * body.n > MAX_CHOICES:
            raise RequestError(f"the number of prompts times n must be at most {MAX_CHOICES}", "prompt")
        if body.best_of not in (None, body.n):
            raise RequestError("best_of is supported only when it equals n", "best_of")
        self._written_chars = [0] * (len(self._prompts) * body.n)
        limit = body.max_completion_tokens or body.max_tokens
        wanted = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
        return processor.choices(
            body,
            (  # one by one, so that the first that is too long ends the work
                processor.encode(prompt, "prompt", body.add_special_tokens) if isinstance(prompt, str) else prompt
                for prompt in self._prompts
            ),
            n=body.n,
            max_tokens=max(DEFAULT_MAX_TOKENS, body.min_tokens) if limit is None else limit,
            logprobs=body.logprobs,
            prompt_logprobs=max(wanted, default=None),
            grammar=response_grammar(body.response_format),
        )

    def whole_choice(self, total: Progress) -> Json:
        body, choice = self.body, self.choices[total.index]
        echoed = self._prompt_text(total.index) if body.echo and total.first else None
        result = {"index": total.index, "text": (echoed or "") + total.text, "finish_reason": total.finish}
        extras: Json = {"logprobs": None if body.logprobs is None else self._logprobs(total, echoed, body.logprobs)}
        if body.prompt_logprobs is not None and total.first:
            extras["prompt_logprobs"] = prompt_logprobs(choice, total, body.prompt_logprobs)
        return result | extras

    def frame_choices(self, progress: Progress) -> list[Json]:
        choice = self.whole_choice(progress)
        return [choice] if choice["text"] or choice["logprobs"] or progress.first or progress.finish else []

    def _prompt_text(self, index: int) -> str:
        prompt = self._prompts[index // self.body.n]
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt, skip_special_tokens=False)

    def _logprobs(self, progress: Progress, echoed: str | None, count: int) -> Json:
        choice, tokens, offsets = self.choices[progress.index], progress.tokens, []
        logprobs: list[Logprobs | None] = [*progress.logprobs]
        at = self._written_chars[progress.index]
        if echoed is not None:
            tokens = choice.request.prompt + tokens
            logprobs = [None, *(progress.prompt_logprobs or ()), *logprobs]
            for token in choice.request.prompt:
                offsets.append(min(at, len(echoed)))
                raw = self.tokenizer.token_bytes(token)
                if token not in self.tokenizer.special_tokens or echoed.startswith(raw.decode(), at):  # or we added it
                    at += count_chars(raw)
            at = len(echoed)
        for token in progress.tokens:
            offsets.append(at)
            at += 0 if token in choice.detokenizer.hidden_tokens else count_chars(self.tokenizer.token_bytes(token))
        self._written_chars[progress.index] = at
        return completion_logprobs(self.tokenizer, tokens, logprobs, count, offsets)


def split_prompts(prompt: str | list[int | str | list[int]]) -> list[str | list[int]]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [cast(str | list[int], prompt)]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("prompt must be text, token ids, or a list of either", "prompt")
    return cast(list[str | list[int]], prompt)


def count_chars(raw: bytes) -> int:
    """Those that begin in these UTF-8 bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)
