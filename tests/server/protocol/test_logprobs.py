"""Every offset and byte field must point at the text that is returned beside it."""

import random

import pytest

from draftwood.spec.text.tokenizer import Tokenizer
from tests.models import SMALL
from tests.server.protocol.in_process import answer, processor_for
from tests.spec.text.vocabularies import random_text, save_sentencepiece

HI = [{"role": "user", "content": "the cat"}]


@pytest.fixture(scope="module", params=["sentencepiece", "legacy sentencepiece", "byte-level"])
def processor(request, tmp_path_factory):
    if request.param == "byte-level":
        return processor_for(Tokenizer.load(SMALL))
    folder = save_sentencepiece(tmp_path_factory.mktemp("pieces"), legacy="legacy" in request.param)
    return processor_for(Tokenizer.load(folder))


def script(processor, text):
    return [*processor.tokenizer.encode(text, add_special_tokens=False), processor.tokenizer.hf.eos_token_id]


def raw(spelled):
    return bytes.fromhex(spelled[6:].replace("\\x", "")) if spelled.startswith("bytes:") else spelled.encode()


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_a_completions_tokens_spell_its_text_and_each_offset_is_where_its_token_begins(processor, echo, as_ids):
    rng, tokenizer = random.Random(0), processor.tokenizer
    specials = set(tokenizer.hf.all_special_tokens)
    for _ in range(60):
        prompt, tokens = random_text(rng, 5), script(processor, random_text(rng, 5))
        body = {"prompt": tokenizer.encode(prompt) if as_ids else prompt, "echo": echo, "logprobs": 1}
        choice = answer(processor, tokens, **body)
        found, spelled = choice["logprobs"], b""
        assert len(found["tokens"]) == len(tokens) + echo * len(tokenizer.encode(prompt))
        for token, offset, top in zip(found["tokens"], found["text_offset"], found["top_logprobs"], strict=True):
            assert offset == len(spelled.decode(errors="ignore")), (prompt, choice)
            assert top is None or list(top) == [token]
            if token not in specials or choice["text"].startswith(token, offset):
                spelled += raw(token)
        assert spelled.decode() == choice["text"], prompt
        assert as_ids or not echo or choice["text"].startswith(prompt)
        parts = answer(processor, tokens, step=rng.randint(1, 3), **body)
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert {name: [each for part in parts for each in part["logprobs"][name]] for name in found} == found


def test_offsets_stay_inside_a_text_that_a_stop_string_has_cut(processor):
    tokens, body = (
        script(processor, "the cat a naïve b"),
        {"prompt": "a", "echo": True, "logprobs": 0, "stop": "t a naï"},
    )
    choice, parts = answer(processor, tokens, **body), answer(processor, tokens, step=1, **body)
    offsets = choice["logprobs"]["text_offset"]
    assert choice["text"].endswith("the ca") and offsets == sorted(offsets) and offsets[-1] == len(choice["text"])
    assert [offset for part in parts for offset in part["logprobs"]["text_offset"]] == offsets


def test_a_chats_bytes_join_to_its_content(processor):
    rng = random.Random(0)
    for _ in range(60):
        tokens, body = script(processor, random_text(rng, 6)), {"messages": HI, "logprobs": True, "top_logprobs": 1}
        choice = answer(processor, tokens, **body)
        entries = choice["logprobs"]["content"]
        assert choice["message"]["content"] == processor.tokenizer.hf.decode(tokens, skip_special_tokens=True)
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["message"]["content"]
        assert all(raw(entry["token"]) == bytes(entry["bytes"]) for entry in entries[:-1])
        assert all(entry["top_logprobs"][0]["bytes"] == entry["bytes"] for entry in entries)
        parts = answer(processor, tokens, step=2, **body)
        assert [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]] == entries
