"""From a request's body to the engine's requests: templates, tokens, defaults and seeds. It may run on any thread."""

import secrets
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import msgspec

from draftwood.server.preparation import check_wanted
from draftwood.server.protocol.bodies import ChatBody, GenerateBody, Generation, TokenizeBody
from draftwood.server.protocol.choice import Choice
from draftwood.server.protocol.expansion import Totals, check_rendering
from draftwood.server.protocol.limits import MAX_TOKENIZE_CHARS
from draftwood.server.protocol.messages import with_text_content
from draftwood.server.protocol.rendering import as_tools, render_chat
from draftwood.server.tools import ReplySyntax
from draftwood.spec.errors import RequestError
from draftwood.spec.models.generation_config import SAMPLING_FIELDS
from draftwood.spec.sampling.params import SamplingParams, ThinkingBudget
from draftwood.spec.scheduling.request import ModelInfo, Request
from draftwood.spec.text.chat_template import RenderedChat
from draftwood.spec.text.detokenizer import Detokenizer
from draftwood.spec.text.formats import Thinking
from draftwood.spec.text.tokenizer import Tokenizer

CLOSINGS = {"</think>": "\n</think>\n\n"}  # as these models write their closing marker
HARMONY_ANSWER = "<|channel|>final<|message|>"
SEEDS = 2**63
COUNTED_CHARS = 1 << 18  # a longer text is first counted in parts of this size, since tokenizing takes much memory


class InputProcessor:
    def __init__(self, tokenizer: Tokenizer, info: ModelInfo, lora: str | None = None) -> None:
        self.tokenizer, self.info, self.lora = tokenizer, info, lora
        self.reply_syntax = ReplySyntax(tokenizer.template, eos_tokens=info.eos_tokens)
        self._most_chars = info.max_model_len * tokenizer.longest_token_chars

    def for_lora(self, name: str, sampling_defaults: Mapping[str, float] | None = None) -> "InputProcessor":
        """For the requests that pick this adapter. `sampling_defaults` win over its own."""
        own, tokenizer = self.info.loras[name], self.tokenizer.of_loras.get(name, self.tokenizer)
        eos = {token for token in [tokenizer.hf.eos_token_id] if token is not None and token < self.info.vocab_size}
        eos_tokens, defaults = (
            self.info.eos_tokens | own.eos_tokens | eos,
            {**own.sampling_defaults, **(sampling_defaults or {})},
        )
        return InputProcessor(tokenizer, replace(self.info, eos_tokens=eos_tokens, sampling_defaults=defaults), name)

    def render(self, body: ChatBody | GenerateBody | TokenizeBody) -> RenderedChat:
        check_wanted()
        tools = (as_tools(body).tools if isinstance(body, ChatBody) else getattr(body, "tools", None)) or []
        check_rendering(body, tools)
        messages = with_text_content(body.messages or [], bool(tools))
        return render_chat(msgspec.structs.replace(body, messages=messages), self.tokenizer)

    def encode(
        self, prompt: str | list[int] | RenderedChat, body: Generation, add_special_tokens: bool = True
    ) -> list[int]:
        check_wanted()
        if isinstance(prompt, list):
            return prompt
        text, field = (prompt, "prompt") if isinstance(prompt, str) else (prompt.text, "messages")
        if body.truncate_prompt_tokens is None or len(text) > MAX_TOKENIZE_CHARS:
            self._check_length(text, field)
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, add_special_tokens)
        return self.tokenizer.encode_rendered(prompt)

    def chat_tokens(self, body: ChatBody | GenerateBody | TokenizeBody) -> list[int]:
        """A chat's prompt, whether or not it fits the context."""
        chat = self.render(body)
        if len(chat.text) > MAX_TOKENIZE_CHARS:
            raise RequestError(f"messages must come to at most {MAX_TOKENIZE_CHARS} characters", "messages")
        check_wanted()
        return self.tokenizer.encode_rendered(chat)

    def text_bytes(self, tokens: Iterable[int]) -> int:
        """The size of their text, without making it."""
        return sum(count * len(self.tokenizer.token_bytes(token)) for token, count in Counter(tokens).items())

    def choices(
        self,
        body: Generation,
        prompts: Iterable[list[int]],
        *,
        n: int = 1,
        chat: bool = False,
        thinking: Thinking | None = None,
        **fields: Any,
    ) -> list[Choice]:
        """`n` choices for each prompt in turn. `fields` are the `Request`'s that each route spells in its own way."""
        common = self._request(body, **fields)
        if chat and not body.ignore_eos:
            common = replace(common, stop_tokens=common.stop_tokens | self.reply_syntax.stop_tokens)
        hidden = self._hidden_tokens(body, chat)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        choices: list[Choice] = []
        totals = Totals()
        for whole in prompts:
            prompt = self._truncated(whole, body, fields["max_tokens"])
            self._check(common := replace(common, prompt=prompt), chat)
            if body.thinking_token_budget not in (None, -1):
                reasoning = thinking if chat or common.grammar else self._thinking_after(prompt)
                common = replace(common, thinking_budget=reasoning and self._thinking_budget(body, reasoning))
            totals.add_choices(common, n, scored_copies=1 if chat else n)
            room = min(common.max_tokens, self.info.max_model_len - len(prompt))
            totals.add_logprobs(n * (room if body.ignore_eos else min(room, body.min_tokens)), common.logprobs)
            for copy in range(n):
                seed = secrets.randbelow(SEEDS) if body.seed is None else (body.seed + copy) % SEEDS
                sampling = replace(common.sampling, seed=seed)
                request = replace(common, id=uuid.uuid4().hex, sampling=sampling)
                leader = choices[-copy] if copy and common.prompt_logprobs is not None else None
                if leader:  # a request that scores its prompt skips the prefix cache
                    request = replace(request, prompt_logprobs=None)
                detokenizer = Detokenizer(
                    self.tokenizer,
                    stops,
                    include_stop=body.include_stop_str_in_output,
                    hidden_tokens=hidden,
                    opens_text=chat and not getattr(body, "continue_final_message", False),
                    thinking=thinking,
                )
                choices.append(Choice(len(choices), request, detokenizer, shares_prompt=copy > 0, leader=leader))
        return choices

    def _request(self, body: Generation, *, max_tokens: int | None, **fields: Any) -> Request:
        settings: dict[str, Any] = {"temperature": 1.0, **self.info.sampling_defaults}
        usual_tokens, suppressed = settings.pop("max_tokens", None), settings.pop("bad_words", ())
        if max_tokens is None:
            max_tokens = max(usual_tokens, body.min_tokens) if usual_tokens else self.info.max_model_len
        if body.min_tokens > max_tokens:
            raise RequestError("min_tokens must not be more than max_tokens", "min_tokens")
        if fields.get("grammar") is not None:
            for name in ("min_tokens", "ignore_eos"):
                if getattr(body, name):
                    raise RequestError(f"{name} cannot be used with structured output or an enforced tool call", name)
        settings |= {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        settings["top_k"] = max(0, int(settings.get("top_k", 0)))  # -1 is vLLM's way to say "all"
        ends = self.info.eos_tokens if self.lora and not body.ignore_eos else ()  # the engine knows only the base's
        return Request(
            id="",
            prompt=[],
            max_tokens=max_tokens,
            sampling=SamplingParams(
                **settings,
                bad_words=suppressed + self._bad_words(body.bad_words),
                logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
            ),
            stop_tokens=frozenset((*body.stop_token_ids, *ends)),
            ignore_eos=body.ignore_eos,
            min_tokens=body.min_tokens,
            prediction=self._prediction(body),
            priority=body.priority,
            cache_salt=body.cache_salt,
            lora=self.lora,
            **fields,
        )

    def _thinking_budget(self, body: Generation, thinking: Thinking) -> ThinkingBudget:
        if thinking.header_end:  # without its channel, the next message could be more reasoning, or a call
            closing = f"{thinking.closer}<|start|>assistant"
            closing += "" if getattr(body, "tools", None) or getattr(body, "functions", None) else HARMONY_ANSWER
        else:
            closing = CLOSINGS.get(thinking.closer, thinking.closer)
        return ThinkingBudget(
            tokens=body.thinking_token_budget or 0,
            opener="" if thinking.opened else thinking.opener,
            closer=thinking.closer,
            closing=tuple(self.tokenizer.encode(closing, add_special_tokens=False)),
        )

    def _thinking_after(self, prompt: list[int]) -> Thinking | None:
        text = self.tokenizer.decode(prompt, skip_special_tokens=False)
        return self.reply_syntax.thinking_after(text, continued=True)

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """A word has other tokens after a space than at the start of a line, so both are banned."""
        if not all(words):
            raise RequestError("bad_words cannot hold an empty text", "bad_words")
        texts = [prefix + (word.lstrip() or word) for word in words for prefix in ("", " ")]
        return tuple(dict.fromkeys(tuple(self.tokenizer.encode(text, add_special_tokens=False)) for text in texts))

    def _prediction(self, body: Generation) -> list[int]:
        """No answer is longer than the context, and a prediction never changes one, so the rest can go."""
        content, room = body.prediction.content if body.prediction else "", self.info.max_model_len
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        tokens: list[int] = []
        for start in range(0, min(len(text), self._most_chars), COUNTED_CHARS):
            if len(tokens) < room:
                tokens += self.tokenizer.encode(text[start : start + COUNTED_CHARS], add_special_tokens=False)
        return tokens[:room]

    def _truncated(self, prompt: list[int], body: Generation, max_tokens: int | None) -> list[int]:
        if (count := body.truncate_prompt_tokens) is None:
            return prompt
        if count == 0:
            raise RequestError("truncate_prompt_tokens must be -1, or at least 1", "truncate_prompt_tokens")
        if count == -1:  # what leaves room for the answer, unless that would be nothing
            room = self.info.max_model_len
            count = room - (max_tokens if max_tokens is not None and max_tokens < room else 1)
        return prompt[-count:] if body.truncation_side == "left" else prompt[:count]

    def _check_length(self, text: str, field: str) -> None:
        """Refuse a text that is far too long, without the time and memory that all of its tokens would take."""
        starts = range(0, len(text) - COUNTED_CHARS, COUNTED_CHARS)
        counts = (len(self.tokenizer.encode(text[at : at + COUNTED_CHARS], False)) for at in starts)
        if len(text) > self._most_chars or any(total > 2 * self.info.max_model_len for total in accumulate(counts)):
            message = f"This model's maximum context length is {self.info.max_model_len} tokens, and {field} has more."
            raise RequestError(message, field, "context_length_exceeded")

    def _hidden_tokens(self, body: Generation, chat: bool) -> frozenset[int]:
        hidden = self.tokenizer.special_tokens if body.skip_special_tokens else frozenset()
        if chat:
            hidden -= self.reply_syntax.marker_tokens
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
