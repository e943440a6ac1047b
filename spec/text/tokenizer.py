"""Text to tokens and back, on transformers' tokenizers and chat templates."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from draftwood.spec.errors import RequestError, UserError
from draftwood.spec.models.hub import find

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece spells a byte that has no piece
# Byte-level BPE spells a printable byte as itself, and the other 68 as the characters from U+0100 on.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf  # transformers' own object
        self._core = hf.backend_tokenizer  # transformers' `encode` changes settings on each call, which threads trip on
        self._core.no_truncation()
        self._core.no_padding()
        self._added = self._core.get_added_tokens_decoder()
        self._byte_level = self._core.decoder is not None and self._core.decoder.decode(["aĠb"]) == "a b"
        self._bytes: dict[int, bytes] = {}
        self.special_tokens = frozenset(token for token, added in self._added.items() if added.special)

    @classmethod
    def load(cls, model: str | Path, chat_template: str | None = None) -> "Tokenizer":
        """`model` is a hub name or a folder. `chat_template` is Jinja text, or a file that holds it."""
        folder = tokenizer_folder(str(model))
        from transformers import AutoTokenizer  # takes seconds, so a wrong name is reported first

        try:
            tokenizer = cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
        except Exception as error:  # the tokenizers library raises plain Exception
            raise UserError(f"cannot load the tokenizer of {model}: {first_line(error)}") from None
        if len(tokenizer.hf) <= len(tokenizer._added):  # transformers makes an empty one when the files are missing
            raise UserError(f"{model} has no tokenizer; its folder needs a tokenizer.json")
        if chat_template is not None:
            tokenizer.hf.chat_template = read_template(chat_template)
        return tokenizer

    @property
    def chat_template(self) -> str | None:
        template = self.hf.chat_template
        return template.get("default") if isinstance(template, dict) else template

    @cached_property
    def longest_token_chars(self) -> int:
        return max(map(len, self._core.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise RequestError("the prompt holds half of a surrogate pair, which is not text", "prompt") from None
        # Only the batch calls let go of the GIL.
        return self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._core.decode(list(tokens), skip_special_tokens=skip_special_tokens)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **template_kwargs: Any) -> str:
        if not self.hf.chat_template:
            raise RequestError(
                "this model has no chat template; send a plain prompt, or set --chat-template", "messages"
            )
        template_kwargs.setdefault("add_generation_prompt", not template_kwargs.get("continue_final_message"))
        try:
            return self.hf.apply_chat_template(list(messages), tokenize=False, **template_kwargs)
        except Exception as error:  # a template is a program, and can raise anything
            # Only `raise_exception` gives the template's own words. Any other message may quote the prompt.
            reason = first_line(error) if type(error).__name__ == "TemplateError" else type(error).__name__
            raise RequestError(f"the chat template refused these messages: {reason}", "messages") from None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **template_kwargs: Any) -> list[int]:
        """The prompt for the assistant's next turn."""
        return self.encode(self.render_chat(messages, **template_kwargs), add_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token)
        return known

    def _spell(self, token: int) -> bytes:
        piece = self._core.id_to_token(token)
        if piece is None:  # a model may have more rows than its tokenizer has tokens
            return b""
        if byte := not self._byte_level and BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._byte_level and token not in self._added and all(char in BYTE_OF for char in piece):
            return bytes(BYTE_OF[char] for char in piece)
        if self._core.decoder is None:
            return f" {piece}".encode()
        # Decoders drop the space that opens a text, so put something before it.
        return self._core.decoder.decode(["a", piece]).removeprefix("a").encode()


def tokenizer_folder(model: str) -> Path:
    """A peft adapter that brings no tokenizer uses its base's."""
    folder = find(model, weights=False)
    adapter = folder / "adapter_config.json"
    if not adapter.exists() or any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model")):
        return folder
    try:
        return find(json.loads(adapter.read_bytes())["base_model_name_or_path"], weights=False)
    except (json.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"{adapter} does not name a base model") from None


def read_template(text_or_path: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    template = text_or_path
    if "{{" not in template and "{%" not in template:
        try:
            template = Path(text_or_path).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"cannot read the chat template {text_or_path}: {first_line(error)}") from None
    try:
        render_jinja_template([], chat_template=template)  # compiles it, and renders nothing
    except TemplateSyntaxError as error:
        raise UserError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
    return template


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
