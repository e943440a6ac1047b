"""The Python API: the engine in the caller's own process, with the server's options, defaults and errors."""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Any, overload

import msgspec

from draftwood.server.protocol.bodies import GenerateBody
from draftwood.server.protocol.choice import Choice
from draftwood.server.protocol.generate import plain_choice
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.server.protocol.json_body import convert
from draftwood.spec.config import DEFAULT_MODEL, EngineConfig
from draftwood.spec.errors import RequestError, UserError
from draftwood.spec.models.sources import tokenizer_source
from draftwood.spec.outputs import TARGET
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.verify_kernels.errors import UnsupportedError

Prompt = str | list[int]
Chat = Sequence[Mapping[str, Any]]
Propose = Callable[[list[int]], Mapping[int, float]]
NOT_OPTIONS = frozenset({"model", "prompt", "messages", "stream", "trace", "timeout"})


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # an EOS is included
    sources: list[str]  # who proposed each token: target, head, model, lookup, prediction, or one of `drafters`
    finish_reason: str  # stop or length
    prompt_tokens: int


class LLM:
    """A loaded model. Calls from several threads, and streams that are open at once, share one batch."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        chat_template: str | None = None,
        drafters: Mapping[str, Propose] | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are the engine flags of `draftwood serve`, such as `draft` and `quantize`.

        Each of `drafters` maps the tokens so far to the chance of each token that it expects next.
        """
        config = engine_config({"model": model, **settings})
        tokenizer = Tokenizer.load(tokenizer_source(config), chat_template)
        # These take seconds to import, so a wrong name is reported first.
        from draftwood.drafts.custom import add_drafters
        from draftwood.drafts.loader import build_engine

        try:
            self._engine = build_engine(config)
        except UnsupportedError as error:
            raise UserError(str(error)) from None
        add_drafters(self._engine, drafters or {})
        self._engine.grammars.prepare()
        self._processor = InputProcessor(tokenizer, self._engine.info)
        self._running: dict[str, Choice] = {}
        self._errors: dict[Choice, str] = {}
        self._dropped: list[Choice] = []
        self._lock = threading.Lock()

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue a text or a list of token ids, or a list of those in one batch."""
        return self._complete("prompt", prompt, is_batch(prompt, (str, list, tuple)), options)

    @overload
    def chat(self, messages: Chat, **options: Any) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Chat], **options: Any) -> list[Completion]: ...
    def chat(self, messages: Any, **options: Any) -> Completion | list[Completion]:
        """Answer a list of messages, or a list of such chats in one batch."""
        return self._complete("messages", messages, is_batch(messages, (list, tuple)), options)

    def stream(self, prompt: Prompt | Chat, **options: Any) -> Iterator[str]:
        """The answer to one prompt or chat, as it comes. Closing the iterator ends the request."""
        field = "messages" if prompt and is_batch(prompt, (Mapping,)) else "prompt"
        return self._pieces(self._choice(field, prompt, options))

    def _stream_tokens(self, messages: Chat, **options: Any) -> Generator[tuple[str, str], None, None]:
        """For `draftwood chat`: each token's text, and who proposed it."""
        with closing(self._steps(self._choice("messages", messages, options))) as steps:
            for pieces, sources in steps:
                yield from zip_longest(pieces, sources, fillvalue=TARGET)

    def _choice(self, field: str, prompt: object, options: dict[str, Any]) -> Choice:
        if wrong := sorted(NOT_OPTIONS & options.keys()):
            raise RequestError(f"{wrong[0]} is not supported", wrong[0])
        if isinstance(biases := options.get("logit_bias"), dict):  # JSON's keys are text, and Python's need not be
            options = options | {"logit_bias": {str(token): bias for token, bias in biases.items()}}
        return plain_choice(convert({field: prompt, **options}, GenerateBody), self._processor)

    def _complete(self, field: str, given: Any, batch: bool, options: dict[str, Any]) -> Completion | list[Completion]:
        choices = [self._choice(field, prompt, options) for prompt in (given if batch else [given])]
        with self._added(choices):
            for choice in choices:
                while self._advance(choice):
                    pass
        results = [
            Completion(total.text, total.tokens, total.sources, str(total.finish), len(choice.request.prompt))
            for choice in choices
            if (total := choice.total)
        ]
        return results if batch else results[0]

    def _pieces(self, choice: Choice) -> Iterator[str]:
        with closing(self._steps(choice)) as steps:
            yield from (text for pieces, _ in steps if (text := "".join(pieces)))

    def _steps(self, choice: Choice) -> Generator[tuple[list[str], list[str]], None, None]:
        """The pieces of text that are new after each step, and their sources."""
        given, running = 0, True
        with self._added([choice]):
            while running:
                running = self._advance(choice)
                with self._lock:  # another thread's step may be adding to them
                    total = choice.total
                    pieces, sources = (total.pieces[given:], total.sources[given:]) if total else ([], [])
                given += len(pieces)
                yield pieces, sources

    @contextmanager
    def _added(self, choices: list[Choice]) -> Iterator[None]:
        try:
            with self._lock:
                for choice in choices:
                    self._engine.add(choice.request)
                    self._running[choice.request.id] = choice
            yield
        finally:
            self._dropped += choices  # the collector may close a stream in the middle of a step, so no lock here

    def _advance(self, wanted: Choice) -> bool:
        """Take one step for everyone, unless `wanted` is done. Return whether it goes on."""
        with self._lock:
            while self._dropped:
                self._end(dropped := self._dropped.pop())
                self._errors.pop(dropped, None)
            for output in self._engine.step().outputs if wanted.request.id in self._running else ():
                choice = self._running[output.request_id]
                if output.finish == "error":
                    self._errors[choice] = output.error or "generation failed"
                if choice.read(output).finish:
                    self._end(choice)
            if wanted in self._errors:
                raise RequestError(self._errors[wanted])
            return wanted.request.id in self._running

    def _end(self, choice: Choice) -> None:
        if self._running.pop(choice.request.id, None):
            self._engine.abort(choice.request.id)


def is_batch(given: object, item_types: tuple[type, ...]) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(item, item_types) for item in given)


def engine_config(settings: dict[str, Any]) -> EngineConfig:
    if unknown := sorted(settings.keys() - {field.name for field in fields(EngineConfig)}):
        raise UserError(f"{unknown[0]} is not a setting of LLM")
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    try:
        return msgspec.convert({name: value for name, value in given.items() if value is not None}, EngineConfig)
    except msgspec.ValidationError as error:
        raise UserError(str(error).replace("`$.", "`")) from None
