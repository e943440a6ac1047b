import io
import json
import random
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from draftwood.spec.text.gguf_tokenizer import GgufVocabulary
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.spec.utils.gguf_file import read_gguf
from draftwood.spec.utils.hub import find
from tests.gguf_files import VOCABULARY, write_gguf
from tests.models import SMALL

LINES = Path("LICENSE").read_text().splitlines()
PIECES = ["the", "License", "don't", " ", "  ", "\n", "\t", "12345", ".", "?!", "naïve", "日本語", "🙂", "<b>"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=seed)) for seed in range(60)]


def vocabulary(path, architecture="llama", **keys):
    return write_gguf(
        path / "vocabulary.gguf", architecture, {f"tokenizer.ggml.{key}": own for key, own in keys.items()}
    )


def test_byte_level_ids_are_the_originals(tmp_path):
    original = tokenizers.Tokenizer.from_file(str(path := find(SMALL, weights=False) / "tokenizer.json"))
    model = json.loads(path.read_bytes())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3] * len(original.get_added_tokens_decoder())
    types += [1] * (len(tokens) - len(types))
    keys = {"tokens": [*tokens, "[PAD]"], "token_type": [*types, 5], "merges": model["merges"]}
    ours = Tokenizer.load(vocabulary(tmp_path, model="gpt2", pre="smollm", **keys))
    assert ours.hf.get_vocab() == model["vocab"]
    for text in (*TEXTS, "a<|im_end|> b"):
        assert ours.encode(text) == original.encode(text).ids


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_ids_are_that_librarys(tmp_path, prefix):
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    settings |= {"add_dummy_prefix": prefix, "remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=(model := io.BytesIO()), vocab_size=600, num_threads=1, **settings
    )
    theirs, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), list(range(600))
    keys = {"tokens": theirs.id_to_piece(ids), "scores": theirs.get_score(ids), "add_space_prefix": prefix}
    ours = Tokenizer.load(vocabulary(tmp_path, model="llama", token_type=[2, 3, 3] + [6] * 256 + [1] * 341, **keys))
    for text in (*TEXTS, *LINES):
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("tokens", "types", "ends"),
    [
        (["eos", "<|eot_id|>", "<|eom_id|>", "<|start|>"], [3, 3, 3, 3], {0, 1, 2}),
        (["eos", "<|end|>", "</s>"], [3, 3, 4], {0, 1}),
        (["eos", "<|end|>", "<|return|>", "<|call|>"], [3, 3, 3, 3], {0, 2, 3}),
    ],
)
def test_end_tokens_are_known_by_their_spelling_too(tmp_path, tokens, types, ends):
    file = vocabulary(tmp_path, model="gpt2", tokens=tokens, token_type=types, eos_token_id=0)
    assert GgufVocabulary(read_gguf(Path(file))).end_tokens() == ends


def test_a_template_for_tools_is_kept_beside_the_default(tmp_path):
    file = write_gguf(tmp_path / "a.gguf", "llama", VOCABULARY | {"tokenizer.chat_template.tool_use": "tools"})
    assert Tokenizer.load(file).hf.chat_template == {
        "default": VOCABULARY["tokenizer.chat_template"],
        "tool_use": "tools",
    }
