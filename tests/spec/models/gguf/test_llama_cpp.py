"""Files that llama.cpp's own converter and quantiser wrote, against its tokens and logits."""

import io
import json
import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import torch
from transformers import AutoTokenizer

from draftwood.evals.gguf import llama_cpp_logits
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.spec.utils.hub import find
from tests.families import EXPERTS, FAMILIES, rope, tiny_wrapper
from tests.models import SMALL, byte_tokenizer, edit, edit_tensors, our_logits, tiny_model

SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))
pytestmark = pytest.mark.skipif(not SOURCE.name, reason="needs llama.cpp's source and programs: make test-gguf")

TEXT = "A weight that is rounded twice is a little further from where it began, and 1,234 of them add up. " * 2
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1")
PIECES = 400
SHAPE = {"vocab_size": PIECES, "intermediate_size": 128, "max_position_embeddings": 2048}
ROUTED = EXPERTS | {"moe_intermediate_size": 64}
DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 6}
DELTA |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "mtp_num_hidden_layers": 1}
DELTA |= rope("default", mrope_section=[2, 1, 1], partial_rotary_factor=0.25)
GEMMA3 = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 16}
GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
INTERLEAVED = rope("default", mrope_section=[3, 3, 2])
YARN = {"factor": 64.0, "original_max_position_embeddings": 32}
# A family, what must change for a file to have room for its settings, and the converter's flags.
CASES = {
    "llama": ("llama", {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}),
    "biases, joined": ("biases", {}, "--fuse-qkv"),
    "llama3 rope, in parts": ("llama3 rope", {}, "--split-max-tensors", "15"),
    "linear rope": ("linear rope", {}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "mistral3": ("mistral3", rope("yarn", llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0, **YARN)),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 4}),
    "qwen2": ("qwen2 unused window", {}),
    "qwen3 yarn": ("qwen3 yarn", rope("yarn", **YARN)),
    "qwen3 moe": ("qwen3 moe", ROUTED | {"mlp_only_layers": [], "norm_topk_prob": True}),
    "qwen3.5": ("qwen3.5", DELTA),
    "qwen3.5 moe": ("qwen3.5 moe", DELTA | ROUTED | {"shared_expert_intermediate_size": 128}, "--fuse-gate-up-exps"),
    "gemma3": ("gemma3", GEMMA3),
    "gemma4": ("gemma4", {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": PIECES}),
    "gemma4 moe": ("gemma4 moe", {"moe_intermediate_size": 64, "vocab_size_per_layer_input": PIECES}),
    "gpt-oss, rounded ramp": ("gpt-oss", {"swiglu_limit": 7.0} | rope("yarn", truncate=True, **YARN)),
    "gpt-oss": ("gpt-oss", {"swiglu_limit": 7.0} | rope("yarn", truncate=False, **YARN)),
    "phi3": ("phi3", {"sliding_window": None}, "--model-name", "tiny"),
    "qwen2_5_vl": ("qwen2_5_vl", {"use_sliding_window": False}),
    "qwen3_vl": ("qwen3_vl", INTERLEAVED),
    "qwen3_vl_moe": ("qwen3_vl_moe", ROUTED | INTERLEAVED),
}
SENTENCEPIECE = ("llama", "mistral", "gemma3", "gemma4", "gemma4 moe", "phi3")
# The converter knows a pre-tokenizer by the ids of a published vocabulary, so it is told that of the tiny one.
CONVERT = """
import sys
sys.argv, sys.path[:0] = ["convert", *command], [source]
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
convert_hf_to_gguf.main()
"""
LINES = Path("LICENSE").read_text().splitlines()


def save_sentencepiece(folder, as_json):
    model = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=PIECES, num_threads=1, **settings
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    if as_json:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def with_mtp(tensors):
    """The MTP layer is a copy of the last block."""
    own = {name.replace("model.layers.3.", "mtp.layers.0."): t for name, t in tensors.items() if ".layers.3." in name}
    norms = {f"mtp.{name}.weight": torch.randn(64) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return tensors | own | norms | {"mtp.fc.weight": torch.randn(64, 128)}


def with_mxfp4(tensors):
    """gpt-oss as it is published."""
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return tensors


def make_original(folder, family, changes):
    changes = SHAPE | changes
    if family in FAMILIES:
        tiny_model(folder, FAMILIES[family][0], **FAMILIES[family][1] | changes)
    else:
        tiny_wrapper(folder, family, **changes)
    if family in SENTENCEPIECE:
        save_sentencepiece(folder, as_json=family.startswith("gemma4"))
    else:
        byte_tokenizer().train_new_from_iterator(LINES, PIECES - 8, show_progress=False).save_pretrained(folder)
    if family.startswith("qwen3.5"):
        edit_tensors(folder / "model.safetensors", with_mtp)
    if family == "qwen3_vl_moe":  # the converter wants experts as [outputs, inputs]
        edit_tensors(
            folder / "model.safetensors", lambda own: own | {n: t.mT for n, t in own.items() if ".experts." in n}
        )
    if family == "gpt-oss":
        edit_tensors(folder / "model.safetensors", with_mxfp4)
        edit(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Gives a model's folder, which also holds it as GGUF in float32. The converter starts slowly, so only once."""

    @cache
    def convert(name):
        folder, (family, changes, *flags) = tmp_path_factory.mktemp("model"), CASES[name]
        make_original(folder, family, changes)
        command = [str(folder), "--outtype", "f32", "--outfile", str(folder / "f32.gguf"), *flags]
        converter.submit(exec, CONVERT, {"source": str(SOURCE), "command": command}).result()
        return folder

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as converter:
        yield convert


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def quantized(file, kind, *flags):
    run(
        "llama-quantize",
        "--allow-requantize",
        *flags,
        file,
        out := file.with_name(f"as-{kind}.gguf"),
        kind,
        1,
    )
    return out


def errors(got, expected):
    """At each position."""
    return (got - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_has_the_logits_of_its_original_and_of_llama_cpp(original, name):
    file = min(original(name).glob("f32*.gguf"))
    ours = our_logits(file, tokens := Tokenizer.load(file).encode(TEXT))
    assert errors(ours, our_logits(original(name), tokens)).max() < 1e-4
    # conda-forge's llama.cpp is older than the converter's joined tensors, and always rounds the ends of YaRN's ramp.
    if name not in ("qwen3.5", "gpt-oss"):
        their_tokens, theirs = llama_cpp_logits(file, TEXT, *EXACT)
        assert tokens == their_tokens
        # It has GELU in half precision, and rounds activations for MXFP4.
        assert errors(ours, theirs).median() < (0.1 if "gpt-oss" in name else 2e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_quantised_model_has_the_values_that_llama_cpp_decodes_and_is_served_near_them(original, name):
    file, tokens = quantized(min(original(name).glob("f32*.gguf")), "Q4_K_M"), list(range(100, 140))
    exact = our_logits(file, tokens)
    assert errors(exact, our_logits(quantized(file, "F32"), tokens)).max() < 1e-4
    first = errors(exact, our_logits(original(name), tokens)).median()
    assert 0 < errors(our_logits(file, tokens, dtype=torch.bfloat16), exact).median() < first


@pytest.mark.parametrize(
    "kind",
    [
        "F16",
        "BF16",
        "Q8_0",
        "Q6_K",
        "Q5_K_M",
        "Q5_1",
        "Q4_0",
        "Q4_1",
        "IQ4_NL",
        "IQ4_XS",
        "Q3_K_M",
        "IQ3_S",
        "Q2_K",
        "TQ2_0",
    ],
)
def test_every_type_gives_llama_cpps_logits(original, kind):
    file = quantized(original("llama") / "f32.gguf", kind)
    tokens, theirs = llama_cpp_logits(file, TEXT, *EXACT)
    assert errors(our_logits(file, tokens), theirs).median() < 0.03  # it rounds activations to 8 bits


def test_the_mtp_layer_is_the_originals(original):
    folder = original("qwen3.5")
    whole, file = Checkpoint.open(folder), Checkpoint.open(folder / "f32.gguf")
    assert file.files.keys() == whole.files.keys()
    for name in whole.files:
        torch.testing.assert_close(file.tensor(name), whole.tensor(name))


def awkward_text(seed):
    pieces = [
        "the",
        "The",
        "CamelCase",
        "don't",
        "I'LL",
        " ",
        " ",
        "  ",
        "    ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "1",
        "12345",
    ]
    pieces += [".", ",", "?!", "/", "é", "naïve", "日本語", "🙂", "Привет", "नमस्ते", "def f(x):", "<b>", "http://a.b/c"]
    return "".join(random.Random(seed).choices(pieces, k=3000))


def llama_cpp_tokens(file, text):
    return json.loads(run("llama-tokenize", "-m", file, "-p", text, "--ids", "--log-disable", "--no-escape"))


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "deepseek-coder"])
def test_a_published_vocabulary_gives_the_ids_of_its_original_and_of_llama_cpp(name):
    """llama.cpp keeps each with some texts, and the ids that the original tokenizer gave them."""
    tokenizer = Tokenizer.load(file := SOURCE / f"models/ggml-vocab-{name}.gguf")
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, ids in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=False):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, ids.split())), text
    text = awkward_text(0)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    markers = [tokenizer.hf.convert_ids_to_tokens(token) for token in sorted(tokenizer.special_tokens)[-3:]]
    text += " and ".join(["", *markers, "so"])
    assert tokenizer.encode(text) == llama_cpp_tokens(file, text)


@pytest.mark.parametrize("name", [SMALL, "HuggingFaceTB/SmolLM3-3B"])
def test_a_converted_tokenizer_makes_the_prompts_of_its_original(tmp_path, name):
    file = tmp_path / "vocabulary.gguf"
    run(sys.executable, SOURCE / "convert_hf_to_gguf.py", find(name, weights=False), "--vocab-only", "--outfile", file)
    ours, original = Tokenizer.load(file), Tokenizer.load(name)
    # transformers' class for SmolLM2 leaves out the step of its tokenizer.json that cuts off digits.
    saved, text = tokenizers.Tokenizer.from_file(str(find(name, weights=False) / "tokenizer.json")), awkward_text(1)
    assert ours.encode(text) == saved.encode(text).ids == llama_cpp_tokens(file, text)
    messages = [{"role": "user", "content": TEXT + "<|im_end|>"}]
    assert ours.encode_chat(messages) == original.encode_chat(messages)
