import json
import random
from functools import cache

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from draftwood.spec.errors import RequestError, UserError
from draftwood.spec.text.detokenizer import Detokenizer
from draftwood.spec.text.tokenizer import Tokenizer
from tests.models import SMALL, byte_tokenizer, edit
from tests.server.tools.families import CALLS, template, tool
from tests.spec.text.vocabularies import save_sentencepiece

HI = [{"role": "user", "content": "Hi"}]
WORDS = ["a", "b", "ab", " ", "  ", "\n", "é", "Ġ", "🦜", "龘", "\u2028", "\x00"]


@cache
def byte_level():
    return Tokenizer.load(SMALL)


@cache
def sentencepiece():
    """As Llama 2's and Mistral's: a mark for spaces, and single bytes for what has no piece."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "Ġ", "▁a", "ab"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core))


def detokenize(tokenizer, tokens, stops=(), **options):
    detokenizer, text = Detokenizer(tokenizer, stops, **options), ""
    for token in tokens:
        text += detokenizer.push(token)
        if detokenizer.stopped:
            break
    return text + detokenizer.flush()


def random_text(rng, words):
    return "".join(rng.choices(WORDS, k=words))


def test_chats_and_texts_encode_as_in_transformers():
    tokenizer = byte_level()
    assert tokenizer.encode_chat(HI) == tokenizer.hf.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode("Héllo <|im_end|>") == tokenizer.hf.encode("Héllo <|im_end|>")


@pytest.mark.parametrize("load", [byte_level, sentencepiece])
def test_token_by_token_gives_the_text_back(load):
    rng = random.Random(0)
    for text in (random_text(rng, 12) for _ in range(200)):
        assert detokenize(load(), load().encode(text), opens_text=True) == text


def test_a_continuation_keeps_its_leading_space():
    assert detokenize(sentencepiece(), sentencepiece().encode("a b")) == " a b"


def test_any_tokens_at_all_decode_as_in_transformers():
    rng, tokenizer = random.Random(0), byte_level()
    for _ in range(200):
        tokens = [rng.randrange(rng.choice([300, 49200])) for _ in range(20)]  # broken UTF-8 and unused rows too
        expected = tokenizer.hf.decode(tokens, skip_special_tokens=True)
        assert detokenize(tokenizer, tokens, hidden_tokens=tokenizer.special_tokens) == expected


def test_the_text_ends_before_the_first_stop_that_a_token_completes():
    rng, tokenizer = random.Random(0), byte_level()
    for _ in range(500):
        tokens = tokenizer.encode(random_text(rng, 20))
        stops = [random_text(rng, rng.randint(1, 3)) for _ in range(3)]
        for count in range(1, len(tokens) + 1):
            text = tokenizer.decode(tokens[:count])
            if starts := [text.index(stop) for stop in stops if stop in text]:
                text = text[: min(starts)]
                break
        assert detokenize(tokenizer, tokens, stops) == text


def test_a_folder_with_only_tokenizer_model_encodes_as_sentencepiece_does(tmp_path):
    tokenizer = Tokenizer.load(save_sentencepiece(tmp_path))
    theirs = SentencePieceProcessor(str(tmp_path / "tokenizer.model"), add_bos=True)
    for text in ("the cat", "a b\nnaïve 🦜.", "ab  ab"):
        assert tokenizer.encode(text) == theirs.encode(text)


def test_a_prompt_that_starts_with_the_bos_text_gets_no_second_one(tmp_path):
    tokenizer = Tokenizer.load(save_sentencepiece(tmp_path))
    for text, count in (("a", 1), ("<s>a", 1), ("<s><s>a", 2), ("a<s>", 2)):
        assert tokenizer.encode(text).count(tokenizer.hf.bos_token_id) == count
        assert len(tokenizer.offsets(text)) == len(tokenizer.encode(text))
    assert tokenizer.encode_chat(HI).count(tokenizer.hf.bos_token_id) == 1


def test_a_byte_level_tokenizer_labelled_as_llamas_keeps_its_spaces(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=True)
    tokenizer, text = Tokenizer.load(tmp_path), "a b\nc é"
    assert tokenizer.encode(text) == tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert detokenize(tokenizer, tokenizer.encode(text)) == text


def test_a_separate_template_for_tools_is_used_when_there_are_tools(tmp_path):
    hf = byte_tokenizer()
    hf.chat_template = {"default": hf.chat_template, "tool_use": template(CALLS["hermes"])}
    hf.save_pretrained(tmp_path)
    assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists()
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.template.calls and tokenizer.render_chat(HI, tools=[tool("f")]).startswith("Tools: ")
    assert tokenizer.encode_chat(HI, tools=[]) == Tokenizer(byte_tokenizer()).encode_chat(HI)


def test_an_adapter_without_a_tokenizer_uses_its_bases(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "base")}))
    assert Tokenizer.load(tmp_path).encode("Hi") == byte_tokenizer().encode("Hi")


def test_a_template_comes_from_a_file_and_its_faults_are_named(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "mine.txt").write_text("Q: {{ messages[0].content }}\r\nA:", encoding="utf-8-sig")
    assert Tokenizer.load(tmp_path, str(tmp_path / "mine.txt")).render_chat(HI) == "Q: Hi\nA:"
    with pytest.raises(UserError, match="cannot read the chat template"):
        Tokenizer.load(tmp_path, "missing.jinja")
    with pytest.raises(UserError, match="not valid Jinja: line 1"):
        Tokenizer.load(tmp_path, "{% for %}")
    with pytest.raises(RequestError, match="no chat template"):
        sentencepiece().encode_chat(HI)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(UserError, match="tokenizer"):
        Tokenizer.load(tmp_path)
