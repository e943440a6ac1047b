import random
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from draftwood import LLM
from draftwood.drafts.files.sketch import is_rounded_copy, sketch
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import load_model
from draftwood.spec.parallel.shard import Shard
from draftwood.spec.utils.gguf_file import read_gguf
from draftwood.verify_kernels.backends import load_kernels
from tests.families import tiny_family
from tests.gguf_files import converted, gguf, write_gguf
from tests.models import EOS, edit_tensors, our_logits, tiny_model

TOKENS = list(range(5, 45))
WIDTH = {"intermediate_size": 128}  # whole blocks of 32


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, **WIDTH)


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("family", "changes", "architecture", "keys"),
    [
        ("biases", {}, "llama", {}),
        ("linear rope", {}, "llama", {"rope.scaling.type": "linear", "rope.scaling.factor": 3.0}),
        ("qwen3 moe", {"mlp_only_layers": []}, "qwen3moe", {"expert_count": 8, "expert_weights_norm": False}),
        (
            "gemma3",
            {"query_pre_attn_scalar": 16},
            "gemma3",
            {"attention.sliding_window": 20, "attention.sliding_window_pattern": 2},
        ),
    ],
)
def test_a_file_has_the_logits_of_its_original(tmp_path, family, changes, architecture, keys):
    folder, keys = tiny_family(tmp_path, family, **changes), {f"{architecture}.{key}": own for key, own in keys.items()}
    file = converted(folder, tmp_path / "model.gguf", "F32", architecture, keys)
    assert error(our_logits(file, TOKENS), our_logits(folder, TOKENS)) < 1e-5


def test_stored_rope_frequencies_and_several_parts_are_read_from_any_part(tmp_path):
    folder = tiny_family(tmp_path, "llama3 rope")
    rope = Checkpoint.open(folder).architecture.blocks[0].mixer.rope
    divisors = 500 ** (-torch.arange(8) / 8) / torch.tensor(rope.frequencies)
    converted(folder, tmp_path / "m.gguf", tensors={"rope_freqs.weight": divisors}, split_max_tensors=15)
    assert error(our_logits(tmp_path / "m-00002-of-00003.gguf", TOKENS), our_logits(folder, TOKENS)) < 1e-5
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(UserError, match=r"m-00003-of-00003\.gguf is not beside it"):
        Checkpoint.open(tmp_path / "m-00001-of-00003.gguf")
    with pytest.raises(UserError, match="part 1 of 3"):
        Checkpoint.open((tmp_path / "m-00001-of-00003.gguf").rename(tmp_path / "m.gguf"))


@pytest.mark.parametrize(("kind", "scheme"), [("Q8_0", "int8"), ("Q5_0", "int6"), ("Q4_0", "int5")])
def test_a_quantised_file_is_served_in_one_more_bit_and_loses_less_again(llama, tmp_path, caplog, kind, scheme):
    file = converted(llama, tmp_path / "model.gguf", kind)
    exact = our_logits(file, TOKENS)
    assert_close(our_logits(file, TOKENS, "reference"), exact, atol=1e-3, rtol=1e-3)
    with caplog.at_level("INFO", "draftwood.progress"):
        served = our_logits(file, TOKENS, dtype=torch.bfloat16)
    assert f"17 quantised layers: GGUF weights converted to {scheme}" in caplog.text
    assert error(served, exact) < max(0.8 * error(exact, our_logits(llama, TOKENS)), 0.08)


def test_a_loaded_model_keeps_its_embedding_as_small_as_the_files_and_needs_no_file(llama, tmp_path):
    path = Path(converted(llama, tmp_path / "model.gguf", "Q4_0"))
    model = load_model(Checkpoint.open(path), load_kernels("cpu", "cpu", torch.bfloat16, 1), 64)
    before = model.embed(TOKENS)
    path.write_bytes(b"")
    assert model.embedding.data.nbytes == 259 * 64 * 4.5 / 8
    assert model.embed(TOKENS).equal(before)


def test_tensor_ranks_read_their_own_columns(llama, tmp_path):
    whole = Checkpoint.open(converted(llama, tmp_path / "model.gguf", "Q4_0"))
    weight = Shard.of(whole, 1, 2).weight(name := "model.layers.0.self_attn.q_proj.weight")
    assert weight[[9, 3], 16:48][:, 1:].widened().equal(whole.tensor(name)[[9, 3], 17:48])


def test_the_python_api_chats_with_the_files_template_defaults_and_end_tokens(llama, tmp_path):
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_k": 1, "general.sampling.penalty_repeat": 1.1}
    converted(llama, tmp_path / "blob", keys=keys)
    settings = {"draft": "off", "threads": 1, "kv_cache_gb": 0.004}
    messages, ours = [{"role": "user", "content": "Hi <|im_end|>"}], LLM(str(tmp_path / "blob"), **settings)
    expected = LLM(llama, **settings).chat(messages, max_tokens=8, top_k=1, repetition_penalty=1.1)
    assert ours.chat(messages, max_tokens=8).token_ids == expected.token_ids
    checkpoint = Checkpoint.from_config(EngineConfig(model=str(tmp_path / "blob")))
    assert checkpoint.sampling_defaults == {"temperature": 0.7, "top_k": 1, "repetition_penalty": 1.1}
    assert checkpoint.eos_tokens == {0, EOS}


@torch.no_grad()
def test_a_peft_adapter_runs_over_a_gguf_base(llama, tmp_path):
    config = LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj", "k_proj", "down_proj"])
    (adapted := get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config)).save_pretrained(tmp_path / "lora")
    checkpoint = Checkpoint.open(tmp_path / "lora", converted(llama, tmp_path / "model.gguf"))
    assert error(our_logits(checkpoint, TOKENS), adapted(torch.tensor([TOKENS])).logits[0]) < 1e-4


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize(
    ("changed", "noise"),
    [(None, 0), ("model.embed_tokens.weight", 0.2), ("model.layers.2.input_layernorm.weight", 0.01)],
)
def test_a_sketch_knows_its_model_once_quantised_and_no_other(tmp_path, kind, changed, noise):
    known = sketch(Checkpoint.open(folder := tiny_model(tmp_path, **WIDTH)))
    if changed:
        edit_tensors(
            tmp_path / "model.safetensors",
            lambda own: own | {changed: own[changed] + torch.randn_like(own[changed]) * noise},
        )
    file = Checkpoint.open(converted(folder, tmp_path / "model.gguf", kind))
    assert is_rounded_copy(known, file) == (not changed)
    assert is_rounded_copy(sketch(file), Checkpoint.open(folder))
    assert not is_rounded_copy(known, Checkpoint.open(folder))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"llama.attention.scale": 0.5}, {}, "llama.attention.scale to 0.5"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.pooling_type": 3}, {}, "llama.pooling_type"),
        ({"llama.rope.scaling.type": "ntk"}, {}, "llama.rope.scaling.type"),
        ({"llama.rope.dimension_count": 8}, {}, "part of each head"),
        ({"llama.feed_forward_length": [128, 128, 64, 128]}, {}, "llama.feed_forward_length"),
        ({"llama.context_length": None}, {}, "lacks the key llama.context_length"),
        ({"llama.block_count": 2**31 - 1}, {}, "not a whole model"),
        ({"llama.attention.head_count": "four"}, {}, "cannot load"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"general.sampling.mirostat": 2}, {}, "mirostat"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"tokenizer.ggml.pre": "new"}, {}, "pre-tokenizer, new,.*--tokenizer"),
        ({"tokenizer.ggml.pre": None}, {}, "does not name its pre-tokenizer"),
        ({}, {"blk.0.attn_q.scale": torch.ones(1)}, r"blk\.0\.attn_q\.scale"),
        ({}, {"blk.0.new.weight": torch.ones(1)}, r"blk\.0\.new\.weight"),
        ({}, {"blk.3.ffn_up.weight": None}, r"lack model\.layers\.3\.mlp\.up_proj"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(llama, tmp_path, keys, tensors, message):
    file = converted(llama, tmp_path / "model.gguf", keys=keys, tensors=tensors)
    with pytest.raises(UserError, match=message) as caught:
        checkpoint = Checkpoint.from_config(EngineConfig(model=file))
        our_logits(checkpoint, checkpoint.tokenizer.encode("a"))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-100], "truncated: it has"),
        (lambda data: data[:500], "truncated: it ends inside its header"),
        (lambda data: b"", "it is empty"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file.*DOCTYPE"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data.replace(b"llama", b"mamba", 1), "architecture mamba"),
        (lambda data: re.sub(rb"(?s)(output_norm\.weight.{12})\0", b"\\1\x63", data), "type number 99"),
        (lambda data: re.sub(rb"(?s)(output_norm\.weight.{12})\0", b"\\1\x19", data), "stored as I16"),
    ],
)
def test_a_damaged_or_foreign_file_says_why(llama, tmp_path, change, message):
    path = Path(converted(llama, tmp_path / "model.gguf"))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        Checkpoint.open(path)


def test_an_mmproj_file_is_named_as_one(tmp_path):
    with pytest.raises(UserError, match="an mmproj file"):
        Checkpoint.open(write_gguf(tmp_path / "model.gguf", "clip", {}))


def test_the_header_is_read_as_the_gguf_package_reads_it_and_any_damage_is_a_user_error(llama, tmp_path):
    path = Path(converted(llama, tmp_path / "model.gguf", "Q4_0"))
    ours, theirs = read_gguf(path), gguf.GGUFReader(path)
    for key, value in ours.keys.items():
        assert value == pytest.approx(theirs.fields[key].contents())
    assert {name: t.data().tobytes() for name, t in ours.tensors.items()} == {
        t.name: t.data.tobytes() for t in theirs.tensors
    }
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(200):
        at = rng.randrange(theirs.data_offset)
        (path := tmp_path / "damaged.gguf").write_bytes(data[:at] + rng.randbytes(1) + data[at + 1 :])
        try:
            read_gguf(path)
        except UserError:
            refused += 1
    assert refused > 30
