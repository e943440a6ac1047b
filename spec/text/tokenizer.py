"""Text to tokens and back, on transformers' tokenizers and chat templates."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from draftwood.spec.errors import RequestError, UserError, first_line
from draftwood.spec.text.chat_template import ChatTemplate, RenderedChat
from draftwood.spec.text.gguf_tokenizer import GgufVocabulary
from draftwood.spec.utils.files import read_json
from draftwood.spec.utils.gguf_file import read_gguf
from draftwood.spec.utils.hub import find
from draftwood.spec.utils.sources import tokenizer_of

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece spells a byte that has no piece
# Byte-level BPE spells a printable byte as itself, and the other 68 as the characters from U+0100 on.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self, hf: Any, allow_special_tokens: bool = False, template_defaults: Mapping[str, Any] | None = None
    ) -> None:
        self._allow_special_tokens, self._template_defaults = allow_special_tokens, template_defaults
        self.hf = hf  # transformers' own object
        self._core = hf.backend_tokenizer  # transformers' `encode` changes settings on each call, which threads trip on
        self._core.no_truncation()
        self._core.no_padding()
        self._added = self._core.get_added_tokens_decoder()
        self._byte_level = is_byte_level(self._core)
        self._bytes: dict[int, bytes] = {}
        self.special_tokens = frozenset(token for token, added in self._added.items() if added.special)
        self._adds_bos = self._core.encode("").ids[:1] == [hf.bos_token_id]
        self._bos = hf.bos_token_id
        self.of_loras: dict[str, Tokenizer] = {}  # of the served adapters that frame chats in their own way

    @classmethod
    def load(
        cls,
        model: str | Path,
        chat_template: str | None = None,
        allow_special_tokens: bool = False,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> "Tokenizer":
        """`model` is a hub name, a folder or a GGUF file. `chat_template` is Jinja text, or a file that holds it."""
        folder = find(tokenizer_of(str(model)), weights=False)  # before the slow import, to report a wrong name at once
        file = read_gguf(folder) if folder.is_file() else None
        try:
            hf = GgufVocabulary(file).tokenizer() if file else load_pretrained(folder)
            tokenizer = cls(hf, allow_special_tokens, template_defaults)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise UserError(f"cannot load the tokenizer of {model}: {first_line(error)}") from None
        if len(tokenizer.hf) <= len(tokenizer._added):  # transformers makes an empty one when the files are missing
            raise UserError(f"{model} has no tokenizer; its folder needs a tokenizer.json, or --tokenizer names one")
        if chat_template is not None:
            tokenizer.hf.chat_template = read_template(chat_template)
        elif not tokenizer.hf.chat_template:
            tokenizer.hf.chat_template = processor_template(folder)
        return tokenizer

    @property
    def chat_template(self) -> str | None:
        template = self.hf.chat_template
        return template.get("default") if isinstance(template, dict) else template

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.hf, self._allow_special_tokens, self._template_defaults)

    @cached_property
    def longest_token_chars(self) -> int:
        return max(map(len, self._core.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise RequestError("the prompt holds half of a surrogate pair, which is not text", "prompt") from None
        # Only the batch calls let go of the GIL.
        tokens = self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens[1:] if add_special_tokens and self._doubles_bos(tokens) else tokens

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The character of `text` at which each token of `encode` begins."""
        encoding = self._core.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        offsets, reached = [], 0
        for (start, end), added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True):
            offsets.append(reached if added else min(start, reached))  # a span may leave out its token's space
            reached = max(reached, end)
        return offsets[1:] if add_special_tokens and self._doubles_bos(encoding.ids) else offsets

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._core.decode(list(tokens), skip_special_tokens=skip_special_tokens)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """To read. Encoding it would let a message's text pass for control tokens, as `encode_chat` does not."""
        return self.template.render(messages, **options).text

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """The prompt for the assistant's next turn, as serving makes it. `messages` and `tools` are OpenAI's."""
        return self.encode_rendered(self.template.render(messages, **options))

    def encode_rendered(self, chat: RenderedChat) -> list[int]:
        tokens, control = self.encode(chat.text, add_special_tokens=False), self.template.control_tokens
        return tokens if chat.escaped is None or control.agree(tokens, chat.escaped) else control.encode(chat.escaped)

    def token_bytes(self, token: int, opens_text: bool = False) -> bytes:
        """What a token adds to a text, which may be part of a character.

        SentencePiece marks a text's first word with a space that is not part of it. `opens_text` leaves that out.
        """
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token)
        if opens_text and known[:1] == b" " and known[1:] == self.decode([token], skip_special_tokens=False).encode():
            return known[1:]
        return known

    def _doubles_bos(self, tokens: list[int]) -> bool:
        """Whether a BOS was added to a text that began with its own."""
        return self._adds_bos and tokens[:2] == [self._bos] * 2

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


def load_pretrained(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    hf, saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=False), folder / "tokenizer.json"
    # A class such as LlamaTokenizerFast builds its own pipeline, which over a byte-level vocabulary drops spaces.
    if (
        not is_byte_level(hf.backend_tokenizer)
        and saved.exists()
        and "ByteLevel" in str(read_json(saved).get("decoder"))
    ):
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return hf


def processor_template(folder: Path) -> str | None:
    """A multimodal model may keep its template only in the files of its processor."""
    paths = (folder / name for name in ("chat_template.json", "processor_config.json"))
    return next(filter(None, (read_json(path).get("chat_template") for path in paths if path.exists())), None)


def is_byte_level(core: Any) -> bool:
    return core.decoder is not None and core.decoder.decode(["aĠb"]) == "a b"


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
