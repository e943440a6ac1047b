"""A tokenizer from the vocabulary in a GGUF file."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from draftwood.spec.utils.gguf_file import GgufFile

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # the types of tokens
SPACE = "▁"  # as SentencePiece spells it

ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BEFORE_WORD, BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORD = rf"{BEFORE_WORD}(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = ENDINGS + "|" + BEFORE_WORD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + BLANKS
QWEN2 = ENDINGS + "|" + BEFORE_WORD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + BLANKS
QWEN35 = ENDINGS + "|" + BEFORE_WORD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + BLANKS
TEKKEN = CASED_WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + BLANKS
O200K = CASED_WORD + ENDINGS + r"?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + BLANKS
# A file only names its pre-tokenizer. Each cuts text with these patterns in turn, and has these habits: `bos` opens a
# text with BOS unless the file says, and `whole` takes a word that is a token without merging.
PRE_TOKENIZERS = {
    name: (patterns, habits.split())
    for names, patterns, habits in [
        ("llama3 llama-v3 llama-bpe falcon3 midm-2.0", [LLAMA3], "bos whole"),
        ("dbrx smaug-bpe", [LLAMA3], "whole"),  # Phi-4 and SmolLM3
        ("tekken pixtral", [TEKKEN], "bos whole"),
        ("gpt-4o llama4 kanana2", [O200K], "whole"),
        ("qwen2 deepseek-r1-qwen kormo megrez", [QWEN2], ""),
        ("qwen35", [QWEN35], ""),
        ("smollm starcoder refact minerva-7b", [r"\p{N}", GPT2], ""),
        ("gpt-2 phi-2 mellum trillion granite-docling", [GPT2], ""),
        ("deepseek-coder", [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"], ""),
        ("default", [r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"], ""),
    ]
    for name in names.split()
}
# A file has room for few end tokens, so llama.cpp knows the others by their spelling.
END_TOKENS = frozenset(
    (
        *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "</s>"),
        *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
        *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<EOT>", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>"),
    )
)


class GgufVocabulary:
    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.keys = {key.removeprefix("tokenizer.ggml."): value for key, value in file.keys.items()}
        self.tokens: list[str] = self.keys.get("tokens", [])
        self.types: list[int] = self.keys.get("token_type") or [NORMAL] * len(self.tokens)

    def token(self, role: str) -> int | None:
        default = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self.keys.get("model") == "llama" else None
        token = self.keys.get(f"{role}_token_id", default)
        return token if token in range(len(self.tokens)) else None

    def end_tokens(self) -> frozenset[int]:
        ends = {text: token for token, text in enumerate(self.tokens) if text in END_TOKENS}
        if "</s>" in ends and self.types[ends["</s>"]] != CONTROL:  # then it is HTML
            del ends["</s>"]
        if "<|return|>" in ends:  # gpt-oss goes on to its answer after this
            ends.pop("<|end|>", None)
        named = map(self.token, ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
        return frozenset(token for token in (*ends.values(), *named) if token is not None)

    def tokenizer(self) -> Any:
        """transformers' object, with the file's chat templates."""
        from transformers import PreTrainedTokenizerFast

        count = next((token + 1 for token in reversed(range(len(self.types))) if self.types[token] != UNUSED), 0)
        vocab = {text: token for token, text in enumerate(self.tokens[:count])}  # the rest only pad the embedding
        if (model := self.keys.get("model")) not in ("gpt2", "llama", "gemma4"):
            raise ValueError(f"its tokenizer.ggml.model is {model}, which is not supported; --tokenizer names another")
        for key in ("remove_extra_whitespaces", "precompiled_charsmap", "normalizer.lowercase"):
            if self.keys.get(key):
                raise ValueError(f"it sets tokenizer.ggml.{key}, which is not supported; --tokenizer names another")
        core, adds_bos = self.byte_level(vocab) if model == "gpt2" else (self.sentencepiece(vocab), True)
        core.add_tokens(added := self.added_tokens())
        adds = {"bos": self.keys.get("add_bos_token", adds_bos), "eos": self.keys.get("add_eos_token")}
        around = {role: token for role in adds if adds[role] and (token := self.token(role)) is not None}
        text = [part for part in ("bos", "$A", "eos") if part in (*around, "$A")]
        core.post_processor = processors.TemplateProcessing(single=text, special_tokens=list(around.items()))
        special = {token.content for token in added if token.special}
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        named = {name: self.tokens[token] for name, role in roles.items() if (token := self.token(role)) is not None}
        named = {name: text for name, text in named.items() if text in special or name == "bos_token"}
        return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=self.templates(), **named)

    def byte_level(self, vocab: dict[str, int]) -> tuple[Tokenizer, bool]:
        if (name := self.keys.get("pre")) not in PRE_TOKENIZERS:
            fault = f"its pre-tokenizer, {name}, is not supported" if name else "it does not name its pre-tokenizer"
            raise ValueError(f"{fault}; name the original model as --tokenizer")
        patterns, habits = PRE_TOKENIZERS[name]
        core = Tokenizer(models.BPE(vocab, self.merges(vocab), ignore_merges="whole" in habits))
        if self.keys.get("normalizer.nfc"):
            core.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
        return core, "bos" in habits

    def sentencepiece(self, vocab: dict[str, int]) -> Tokenizer:
        """As in llama.cpp, the space that opens a text also follows each control token, unless the file says."""
        unknown = None if (token := self.token("unknown")) is None else self.tokens[token]
        core = Tokenizer(models.BPE(vocab, self.merges(vocab), unk_token=unknown, fuse_unk=True, byte_fallback=True))
        prefix = self.keys.get("add_space_prefix", self.keys["model"] == "llama")
        scheme = self.keys.get("metaspace.prepend_scheme", "always") if prefix else "never"
        if scheme == "first":
            core.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        else:
            opening = [normalizers.Prepend(SPACE)] * (scheme == "always")
            core.normalizer = normalizers.Sequence([*opening, normalizers.Replace(" ", SPACE)])
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * (scheme != "never"))
        return core

    def merges(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece lists none. It joins any two pieces that spell a third, the one with the best score first."""
        if self.keys["model"] != "llama":
            cuts = ((merge, merge.index(" ", 1)) for merge in self.keys.get("merges", []))
            return [(merge[:at], merge[at + 1 :]) for merge, at in cuts]
        scores = self.keys.get("scores") or [0] * len(self.tokens)
        pieces = sorted((token for token in vocab.values() if self.types[token] == NORMAL), key=lambda t: -scores[t])
        return [
            (text[:at], text[at:])
            for text in map(self.tokens.__getitem__, pieces)
            for at in range(len(text) - 1, 0, -1)
            if text[:at] in vocab and text[at:] in vocab
        ]

    def added_tokens(self) -> list[AddedToken]:
        ends, added = self.end_tokens(), []
        # No file records that Phi-3's markers swallow the blanks after them.
        strips = self.file.architecture == "phi3" and self.keys["model"] == "llama"
        for token, (text, kind) in enumerate(zip(self.tokens, self.types, strict=True)):
            # llama.cpp's converter unmarks Gemma 4's markers of thoughts and calls, for its own parser.
            marker = kind == USER_DEFINED and self.keys["model"] == "gemma4" and "|" in text
            special = kind in (CONTROL, UNKNOWN) or token in ends or marker
            if special or kind == USER_DEFINED:
                rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
                added.append(AddedToken(text, special=special, normalized=False, rstrip=rstrip))
        return added

    def templates(self) -> str | dict[str, str] | None:
        key = "tokenizer.chat_template"
        named = {name[len(key) + 1 :]: text for name, text in self.keys.items() if name.startswith(f"{key}.")}
        return {"default": self.keys[key]} | named if named and key in self.keys else self.keys.get(key)
