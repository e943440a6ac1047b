"""Tokenizers that sentencepiece itself trains, saved as Llama 2's and Mistral's are."""

import json
import random

import sentencepiece

WORDS = ["a", "b", "ab", "the", "cat", "é", "naïve", " ", " ", "  ", "\n", "🦜", "龘", "."]
INST = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{{ eos_token }}{% endfor %}"


def random_text(rng, words):
    return "".join(rng.choices(WORDS, k=words))


def save_sentencepiece(folder, **settings):
    """Only `tokenizer.model`, and no `tokenizer.json`. The two rarest characters have no piece, and become bytes."""
    rng = random.Random(0)
    lines = (random_text(rng, 12).replace("🦜", "").replace("龘", "").replace("\n", "") for _ in range(300))
    with open(folder / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            num_threads=1,
            minloglevel=2,
        )
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": INST, **tokens, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
