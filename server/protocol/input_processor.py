"""From a request's body to the engine's requests: templates, tokens, defaults and seeds. It may run on any thread."""

import inspect
import secrets
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec

from draftwood.server.protocol.bodies import ChatBody, GenerateBody, Generation, Message, TextPart, TokenizeBody
from draftwood.server.protocol.choice import Choice
from draftwood.server.tools import Dialect, template_messages
from draftwood.spec.errors import RequestError
from draftwood.spec.scheduling.request import ModelInfo, Request, SamplingParams
from draftwood.spec.text.detokenizer import Detokenizer
from draftwood.spec.text.tokenizer import Tokenizer

SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)
SEEDS = 2**63


class InputProcessor:
    def __init__(self, tokenizer: Tokenizer, info: ModelInfo) -> None:
        self.tokenizer, self.info = tokenizer, info
        self.dialect = Dialect(tokenizer.hf, eos_tokens=info.eos_tokens)
        self._most_chars = info.max_model_len * tokenizer.longest_token_chars
        # transformers takes these as orders to itself. One of them would let a caller run a template of their own.
        self._reserved = {*inspect.signature(tokenizer.hf.apply_chat_template).parameters, "self", "messages"}
        self._reserved |= {"conversations"}
        self._reserved -= {"documents"}

    def encode(self, text: str, field: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) > self._most_chars:  # spare the seconds that it would take to count them
            message = f"This model's maximum context length is {self.info.max_model_len} tokens, and {field} has more."
            raise RequestError(message, field, "context_length_exceeded")
        return self.tokenizer.encode(text, add_special_tokens)

    def render(self, body: ChatBody | GenerateBody | TokenizeBody) -> str:
        """The chat's prompt, as text."""
        options = dict(body.chat_template_kwargs or {})
        if reserved := sorted(self._reserved & options.keys()):
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
        if isinstance(body, ChatBody) and body.reasoning_effort is not None:
            options = self._effort_options(body.reasoning_effort) | options
        if not isinstance(body, GenerateBody):
            if body.add_generation_prompt and body.continue_final_message:
                raise RequestError("continue_final_message excludes add_generation_prompt", "continue_final_message")
            options |= {"tools": body.tools or None, "continue_final_message": body.continue_final_message}
            if body.add_generation_prompt is not None:
                options["add_generation_prompt"] = body.add_generation_prompt
        messages = [plain_message(message, index) for index, message in enumerate(body.messages or ())]
        return self.tokenizer.render_chat(template_messages(messages), **options)

    def choices(
        self, body: Generation, prompts: Iterable[list[int]], *, n: int = 1, chat: bool = False, **fields: Any
    ) -> list[Choice]:
        """`n` choices for each prompt in turn. `fields` are the `Request`'s that each route spells in its own way."""
        common = self._request(body, **fields)
        hidden = self._hidden_tokens(body, chat)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        choices: list[Choice] = []
        for prompt in prompts:
            self._check(replace(common, prompt=prompt), chat)
            for copy in range(n):
                seed = secrets.randbelow(SEEDS) if body.seed is None else (body.seed + copy) % SEEDS
                sampling = replace(common.sampling, seed=seed)
                request = replace(common, id=uuid.uuid4().hex, prompt=prompt, sampling=sampling)
                detokenizer = Detokenizer(
                    self.tokenizer,
                    stops,
                    include_stop=body.include_stop_str_in_output,
                    hidden_tokens=hidden,
                    opens_text=chat and not getattr(body, "continue_final_message", False),
                )
                choices.append(Choice(len(choices), request, detokenizer, shares_prompt=copy > 0))
        return choices

    def _request(self, body: Generation, *, max_tokens: int | None, **fields: Any) -> Request:
        if max_tokens is None:
            max_tokens = self.info.max_model_len
        if body.min_tokens > max_tokens:
            raise RequestError("min_tokens must not be more than max_tokens", "min_tokens")
        if fields.get("grammar") is not None:
            for name in ("min_tokens", "ignore_eos"):
                if getattr(body, name):
                    raise RequestError(f"{name} cannot be used with JSON output or an enforced tool call", name)
        settings: dict[str, Any] = {"temperature": 1.0, **self.info.sampling_defaults}
        settings |= {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        settings["top_k"] = max(0, int(settings.get("top_k", 0)))  # -1 is vLLM's way to say "all"
        return Request(
            id="",
            prompt=[],
            max_tokens=max_tokens,
            sampling=SamplingParams(
                **settings, logit_bias={int(token): bias for token, bias in body.logit_bias.items()}
            ),
            stop_tokens=frozenset(body.stop_token_ids),
            ignore_eos=body.ignore_eos,
            min_tokens=body.min_tokens,
            prediction=self.encode(joined(body.prediction.content, ""), "prediction") if body.prediction else [],
            priority=body.priority,
            cache_salt=body.cache_salt,
            **fields,
        )

    def _hidden_tokens(self, body: Generation, chat: bool) -> frozenset[int]:
        hidden = self.tokenizer.special_tokens if body.skip_special_tokens else frozenset()
        if chat:
            hidden -= self.dialect.marker_tokens
        if not body.include_stop_str_in_output:
            hidden |= {*body.stop_token_ids, *(() if body.ignore_eos else self.info.eos_tokens)}
        return hidden

    def _check(self, request: Request, chat: bool) -> None:
        try:
            self.info.check(request)
        except RequestError as error:
            if chat and error.field == "prompt":
                error.field = "messages"
            raise

    def _effort_options(self, effort: str) -> dict[str, Any]:
        template = self.tokenizer.chat_template or ""
        if effort != "none" and "reasoning_effort" not in template and "enable_thinking" not in template:
            raise RequestError("this model's chat template has no setting for reasoning_effort", "reasoning_effort")
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def plain_message(message: Message, index: int) -> dict[str, Any]:
    """As chat templates expect it: text for content, and no key for what is unset."""
    content = message.refusal if message.content is None else message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"messages[{index}].content is required", f"messages[{index}].content")
    plain = msgspec.structs.asdict(message) | {
        "role": "system" if message.role == "developer" else message.role,
        "content": joined(content or "", "\n"),
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": message.tool_calls or None,
    }
    return {name: value for name, value in plain.items() if value is not None}


def joined(content: str | list[TextPart], separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text or part.refusal or "" for part in content)
