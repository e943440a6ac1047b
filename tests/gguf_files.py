"""Tiny checkpoints as GGUF files, from the gguf package's writer, names and quantisers."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.models import CHATML, EOS, SPECIAL, byte_tokenizer

gguf = pytest.importorskip("gguf")

KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": (TOKENS := byte_tokenizer().convert_ids_to_tokens(range(259))),
    "tokenizer.ggml.token_type": [3 if token in SPECIAL else 1 for token in TOKENS],
    "tokenizer.ggml.eos_token_id": EOS,
    "tokenizer.chat_template": CHATML,
}


def write_gguf(path, architecture, keys, tensors=None, kind="F32", **options):
    """`kind` is the type of the matrices. A key or tensor that is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            own = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 and "gate_inp" not in name else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def converted(folder, path, kind="F32", architecture="llama", keys=None, tensors=None, **options):
    config = json.loads((Path(folder) / "config.json").read_text())
    own = {key: config.get(name) for key, name in KEYS.items()}
    own["rope.freq_base"] = config["rope_parameters"].get("rope_theta", 1e6)
    own = {f"{architecture}.{key}": value for key, value in own.items()}
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, groups = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), {}
    for name, tensor in sorted(load_file(Path(folder) / "model.safetensors").items()):
        if architecture == "llama" and re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        tensor = tensor + 1 if architecture == "gemma3" and "norm" in name else tensor
        groups.setdefault(names.get_name(re.sub(r"experts\.\d\.", "experts.", name), (".weight", ".bias")), []).append(
            tensor
        )
    stored = {name: torch.stack(group) if "_exps" in name else group[0] for name, group in groups.items()}
    return write_gguf(path, architecture, own | VOCABULARY | (keys or {}), stored | (tensors or {}), kind, **options)
