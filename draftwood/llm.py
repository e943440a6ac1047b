"""The Python API: the engine in the caller's own process, with the server's options, defaults and errors."""

import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields, replace
from itertools import zip_longest
from typing import Any, overload

import msgspec

from draftwood.completion import ChatJob, Completion, PromptJob
from draftwood.server.protocol.choice import Choice
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.spec.config import DEFAULT_MODEL, EngineConfig, read_lora_modules
from draftwood.spec.errors import BatchError, RequestError, UserError
from draftwood.spec.outputs import TARGET
from draftwood.spec.text.lora_tokenizers import load_with_loras
from draftwood.verify_kernels.errors import UnsupportedError

log = logging.getLogger(__name__)

Job = PromptJob | ChatJob
Prompt = str | list[int]
Chat = Sequence[Mapping[str, Any]]
Propose = Callable[[list[int]], Mapping[int, float]]


class LLM:
    """A loaded model. Calls from several threads, and streams that are open at once, share one batch."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        chat_template: str | None = None,
        allow_special_tokens: bool = False,
        drafters: Mapping[str, Propose] | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are the engine flags of `draftwood serve`, such as `draft` and `quantize`.

        Each of `drafters` maps the tokens so far to the chance of each token that it expects next.
        """
        config = engine_config({"model": model, **settings})
        tokenizer = load_with_loras(config, chat_template, allow_special_tokens)
        # These take seconds to import, so a wrong name is reported first.
        from draftwood.build_engine import build_engine
        from draftwood.drafts.model_free.custom import add_drafters

        try:
            self._engine = build_engine(config)
        except UnsupportedError as error:
            raise UserError(str(error)) from None
        add_drafters(self._engine, drafters or {})
        self._engine.grammars.prepare()
        self._processor = InputProcessor(tokenizer, self._engine.info)
        self._processors = {config.model: self._processor} | {
            name: self._processor.for_lora(name) for name in self._engine.info.loras
        }
        self._running: dict[str, Choice] = {}
        self._errors: dict[Choice, RequestError] = {}
        self._dropped: list[Choice] = []
        self._lock = threading.Lock()

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Any) -> list[Completion]: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], *, n: None = None, **options: Any) -> list[Completion]: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], *, n: int, **options: Any) -> list[list[Completion]]: ...
    def generate(self, prompt: Any, **options: Any) -> Any:
        """Continue a text or a list of token ids, or a list of those in one batch. With `n`, each gets a list."""
        return self._complete(PromptJob, prompt, is_batch(prompt, (str, list, tuple)), options)

    @overload
    def chat(self, messages: Chat, *, n: None = None, **options: Any) -> Completion: ...
    @overload
    def chat(self, messages: Chat, *, n: int, **options: Any) -> list[Completion]: ...
    @overload
    def chat(self, messages: Sequence[Chat], *, n: None = None, **options: Any) -> list[Completion]: ...
    @overload
    def chat(self, messages: Sequence[Chat], *, n: int, **options: Any) -> list[list[Completion]]: ...
    def chat(self, messages: Any, **options: Any) -> Any:
        """Answer a list of messages, or a list of such chats in one batch. With `n`, each gets a list."""
        return self._complete(ChatJob, messages, is_batch(messages, (list, tuple)), options)

    def stream(self, prompt: Prompt | Chat, **options: Any) -> Iterator[str]:
        """The answer to one prompt or chat, as it comes. Closing the iterator ends the request."""
        return self._pieces(self._streamed_choice(prompt, options))

    def stream_tokens(self, prompt: Prompt | Chat, **options: Any) -> Generator[tuple[str, str], None, None]:
        """As `stream`, but a token at a time: the text that became final with it, and who proposed it."""
        return self._tokens(self._streamed_choice(prompt, options))

    def _streamed_choice(self, prompt: Prompt | Chat, options: dict[str, Any]) -> Choice:
        for name, default in (("n", 1), ("logprobs", False)):
            if options.get(name) not in (None, default):
                raise RequestError(f"{name} is not supported in a stream; use generate or chat", name)
        kind = ChatJob if prompt and is_batch(prompt, (Mapping,)) else PromptJob
        return self._job(kind, prompt, options, options.pop("model", None)).choices[0]

    def _job(self, kind: type[Job], prompt: object, options: dict[str, Any], model: object) -> Job:
        return kind(prompt, options, self._processor_for(model))

    def _processor_for(self, model: object) -> InputProcessor:
        if model is None:
            return self._processor
        if isinstance(model, str) and model in self._processors:
            return self._processors[model]
        message = f"That model does not exist. This LLM has: {', '.join(self._processors)}."
        raise RequestError(message, "model", "model_not_found")

    def _complete(self, kind: type[Job], given: Any, batch: bool, options: dict[str, Any]) -> Any:
        """A prompt that fails leaves its error in its place, and the others run to their ends."""
        returns_errors = options.pop("return_exceptions", False)
        prompts, models = given if batch else [given], options.pop("model", None)
        if not isinstance(models, list | tuple):
            self._processor_for(models)
            models = [models] * len(prompts)
        if len(models) != len(prompts):
            raise RequestError(f"model has {len(models)} names for {len(prompts)} prompts", "model")
        kind.check_options(options)
        results = [attempt(self._job, kind, own, options, model) for own, model in zip(prompts, models, strict=True)]
        jobs = {index: job for index, job in enumerate(results) if not isinstance(job, RequestError)}
        if 0 < len(jobs) < len(results) and not returns_errors:
            log.warning("%s; the other prompts run first", batch_error(results))
        with self._added([choice for job in jobs.values() for choice in job.choices]):
            for index, job in jobs.items():
                results[index] = attempt(self._finish, job, options.get("n"))
        if not returns_errors and any(isinstance(result, RequestError) for result in results):
            raise batch_error(results) if batch else results[0]
        return results if batch else results[0]

    def _finish(self, job: Job, n: int | None) -> Completion | list[Completion]:
        try:
            for choice in job.choices:
                while self._advance(choice):
                    pass
        finally:
            self._dropped += job.choices
        return job.completions()[0] if n is None else job.completions()

    def _pieces(self, choice: Choice) -> Iterator[str]:
        with closing(self._steps(choice)) as steps:
            yield from (text for pieces, _ in steps if (text := "".join(pieces)))

    def _tokens(self, choice: Choice) -> Generator[tuple[str, str], None, None]:
        with closing(self._steps(choice)) as steps:
            for pieces, sources in steps:
                yield from zip_longest(pieces, sources, fillvalue=TARGET)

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
                    if error := attempt(self._engine.add, choice.request):
                        self._errors[choice] = error
                    else:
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
                    self._errors[choice] = RequestError(output.error or "generation failed")
                if choice.read(output).finish:
                    self._end(choice)
            if wanted in self._errors:
                raise self._errors[wanted]
            return wanted.request.id in self._running

    def _end(self, choice: Choice) -> None:
        if self._running.pop(choice.request.id, None):
            self._engine.abort(choice.request.id)


def is_batch(given: object, item_types: tuple[type, ...]) -> bool:
    """One item of those types is enough, so that a None among prompts is a bad prompt."""
    return isinstance(given, list | tuple) and (not given or any(isinstance(item, item_types) for item in given))


def attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except RequestError as error:
        return error


def batch_error(results: list[Any]) -> BatchError:
    index, *others = (index for index, result in enumerate(results) if isinstance(result, RequestError))
    first, more = results[index], f" (and {len(others)} more of {len(results)})" * bool(others)
    error = BatchError(f"index {index}{more}: {first}", first.field, first.code)
    error.index, error.results = index, results
    return error


def engine_config(settings: dict[str, Any]) -> EngineConfig:
    if unknown := sorted(settings.keys() - {field.name for field in fields(EngineConfig)}):
        raise UserError(f"{unknown[0]} is not a setting of LLM")
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    modules = read_lora_modules(given.pop("lora_modules", None))
    if any(module.name == given["model"] for module in modules):
        raise UserError(f"{given['model']} names both the model and one of lora_modules")
    try:
        config = msgspec.convert({name: value for name, value in given.items() if value is not None}, EngineConfig)
        return replace(config, lora_modules=modules)
    except msgspec.ValidationError as error:
        raise UserError(str(error).replace("`$.", "`")) from None
