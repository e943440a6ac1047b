"""The Python API's requests and results. They pass through the server's own formats, so the two cannot differ."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from draftwood.server.protocol.bodies import Alternatives, Body, ChatBody, ChoiceCount, GenerateBody
from draftwood.server.protocol.chat import ChatFormat
from draftwood.server.protocol.choice import Choice
from draftwood.server.protocol.generate import plain_choices
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.server.protocol.json_body import convert
from draftwood.server.protocol.logprobs import chat_logprobs, count_alternatives
from draftwood.spec.errors import RequestError

B = TypeVar("B", bound=Body)
NOT_OPTIONS = frozenset({"prompt", "messages", "stream", "stream_options", "trace", "timeout", "prompt_logprobs"})


@dataclass(frozen=True)
class Completion:
    text: str  # all that the model wrote, with any reasoning and tool calls
    token_ids: list[int]  # an EOS is included
    sources: list[str]  # who proposed each token: `target`, a built-in drafter, or one of `drafters`
    finish_reason: str  # stop, length or tool_calls
    prompt_tokens: int
    logprobs: list[dict[str, Any]] | None = None  # one for each token, as in a chat completion's `logprobs.content`
    # A chat's reply, in OpenAI's form. Its calls' ids are random, so it is not compared.
    message: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def content(self) -> str:
        return (self.message["content"] or "") if self.message else self.text

    @property
    def reasoning(self) -> str | None:
        return self.message.get("reasoning")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", [])

    @classmethod
    def of(cls, choice: Choice, parsed: dict[str, Any] | None = None) -> "Completion":
        """`parsed` is the choice as /v1/chat/completions gives it."""
        total, prompt_tokens = choice.total, len(choice.request.prompt)
        assert total and total.finish
        if parsed is None:
            scores = None if choice.request.logprobs is None else chat_logprobs(choice, total)
            parsed = {"finish_reason": total.finish, "logprobs": scores, "message": {}}
        finish, logprobs = parsed["finish_reason"], parsed["logprobs"] and parsed["logprobs"]["content"]
        return cls(total.text, total.tokens, total.sources, finish, prompt_tokens, logprobs, parsed["message"])


class PromptBody(GenerateBody, kw_only=True):
    n: ChoiceCount = 1
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class PromptJob:
    def __init__(self, prompt: object, options: dict[str, Any], processor: InputProcessor) -> None:
        body = read_options({"prompt": prompt}, options, PromptBody)
        logprobs = count_alternatives(body.logprobs, body.top_logprobs)
        self.choices = plain_choices(body, processor, n=body.n, logprobs=logprobs)

    @staticmethod
    def check_options(options: dict[str, Any]) -> None:
        read_options({}, options, PromptBody)

    def completions(self) -> list[Completion]:
        return [Completion.of(choice) for choice in self.choices]


class ChatJob(ChatFormat):
    reasons_before_json = False  # so that `text` is the JSON

    def __init__(self, messages: object, options: dict[str, Any], processor: InputProcessor) -> None:
        super().__init__(read_options({"messages": messages}, options, ChatBody), processor, model="")

    @staticmethod
    def check_options(options: dict[str, Any]) -> None:
        read_options({"messages": [{"role": "user"}]}, options, ChatBody)

    def completions(self) -> list[Completion]:
        return list(map(Completion.of, self.choices, self.whole()["choices"]))


def read_options(prompt: dict[str, object], options: dict[str, Any], kind: type[B]) -> B:
    if wrong := sorted(NOT_OPTIONS & options.keys()):
        raise RequestError(f"{wrong[0]} is not supported", wrong[0])
    if isinstance(biases := options.get("logit_bias"), dict):  # JSON's keys are text, and Python's need not be
        options = options | {"logit_bias": {str(token): bias for token, bias in biases.items()}}
    return convert(prompt | options, kind)
