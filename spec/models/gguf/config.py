"""From a GGUF file's keys to transformers' config of the same model. No key is dropped in silence."""

import re
from typing import Any

from draftwood.spec.errors import UserError
from draftwood.spec.models.generation_config import UNSUPPORTED, GenerationConfig
from draftwood.spec.text.gguf_tokenizer import GgufVocabulary
from draftwood.spec.utils.gguf_file import ARCHITECTURES, GgufFile

REQUIRED: Any = object()
# They place images, or repeat what the tensors show.
HARMLESS = re.compile(r"vocab_size|rope\.(dimension_sections|section_order|scaling\.finetuned)|n_deepstack_layers")
# We compute as if these keys had these values, and as if any other were 0.
ASSUMED = {
    "attention.causal": True,
    "expert_gating_func": 1,  # softmax
    "expert_weights_norm": True,
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), 1),
    **dict.fromkeys(("embedding_scale", "logit_scale", "residual_scale", "rope.scaling.yarn_ext_factor"), 1),
}
SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
NEVER = 1e20  # Gemma 4 divides by more than this the frequencies that it does not rotate
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def read_config(file: GgufFile) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**read_settings(file))


def read_settings(file: GgufFile) -> dict[str, Any]:
    """What the model's config.json would hold. Where a file has no room for a setting, it is the published models'."""
    reader = SettingsReader(file)
    settings = reader.common()
    settings |= getattr(reader, settings["model_type"])(settings)
    if settings.get("num_experts") or settings.get("num_local_experts"):
        settings["num_experts_per_tok"] = reader.get("expert_used_count")
    reader.check_all_read()
    return settings


def read_generation(file: GgufFile) -> GenerationConfig:
    prefix = "general.sampling."
    own = {key.removeprefix(prefix): value for key, value in file.keys.items() if key.startswith(prefix)}
    settings = {
        SAMPLING.get(key, prefix + key if prefix + key in UNSUPPORTED else key): value for key, value in own.items()
    }
    if suppressed := file.keys.get("tokenizer.ggml.suppress_tokens"):
        settings["suppress_tokens"] = suppressed
    return GenerationConfig(GgufVocabulary(file).end_tokens(), settings)


class SettingsReader:
    """It has a method for each `model_type`, which gives what that adds to the common settings."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.tensors, prefix = file, file.tensors, f"{file.architecture}."
        self.keys = {key.removeprefix(prefix): value for key, value in file.keys.items() if key.startswith(prefix)}
        self.read: set[str] = set()
        self.layers = range(self.value("block_count") - self.value("nextn_predict_layers", 0))
        if len(self.layers) > len(self.tensors) or "token_embd.weight" not in self.tensors:
            raise UserError(f"it has {len(self.tensors)} tensors, which are not a whole model")

    def value(self, key: str, default: Any = REQUIRED) -> Any:
        self.read.add(key)
        if (value := self.keys.get(key, default)) is REQUIRED:
            raise UserError(f"it lacks the key {self.file.architecture}.{key}")
        return value

    def get(self, key: str, default: Any = REQUIRED, layers: list[int] | None = None) -> Any:
        """A file may list a value for each layer. This is the one that all have, or all of `layers`."""
        if not isinstance(value := self.value(key, default), list):
            return value
        if len(own := {value[layer] for layer in layers or self.layers}) > 1:
            raise self.unsupported(key)
        return own.pop()

    def pattern(self, key: str, period: int) -> list[bool]:
        """True but for every `period`-th layer, unless the file gives another period, or a list."""
        if isinstance(own := self.value(key, period), list):
            return [bool(own[layer]) for layer in self.layers]
        return [not own or (layer + 1) % own > 0 for layer in self.layers]

    def unsupported(self, key: str) -> UserError:
        return UserError(f"it sets {self.file.architecture}.{key} to {self.keys[key]}, which is not supported")

    def check_all_read(self) -> None:
        for key, value in self.keys.items():
            if key not in self.read and not HARMLESS.fullmatch(key) and value != ASSUMED.get(key, 0):
                raise self.unsupported(key)
        if rotation := next((key for key in self.file.keys if ".hadamard." in key), None):
            raise UserError(f"it sets {rotation}: its weights are rotated, which is not supported")

    def has(self, tensor: str) -> bool:
        return any(f"blk.{layer}.{tensor}" in self.tensors for layer in self.layers)

    def common(self) -> dict[str, Any]:
        kind, hidden = ARCHITECTURES[self.file.architecture], self.get("embedding_length")
        heads, varied = self.get("attention.head_count"), [0] if kind == "gemma4_text" else None
        self.head_dim = self.get("attention.key_length", hidden // heads)
        if self.get("attention.value_length", self.head_dim) != self.head_dim:
            raise self.unsupported("attention.value_length")
        # The widest floats are only the norms. Gemma's activations overflow float16.
        kinds = {tensor.kind for tensor in self.tensors.values()} - {"F32"}
        halves = "float16" if kinds == {"F16"} and not kind.startswith("gemma") else "bfloat16"
        return {
            "model_type": kind,
            "dtype": halves if kinds else "float32",
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "hidden_size": hidden,
            "num_hidden_layers": len(self.layers),
            "intermediate_size": self.get("feed_forward_length", hidden, varied),
            "num_attention_heads": heads,
            "num_key_value_heads": self.get("attention.head_count_kv", heads, varied),
            "head_dim": self.head_dim,
            "rms_norm_eps": self.get("attention.layer_norm_rms_epsilon"),
            "max_position_embeddings": self.get("context_length"),
            "rope_parameters": self.rope(),
            "attention_bias": self.has("attn_q.bias") or self.has("attn_qkv.bias"),
            "mlp_bias": self.has("ffn_up.bias"),
            **{f"{role}_token_id": self.file.keys.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")},
            "pad_token_id": None,
        }

    def rope(self) -> dict[str, Any]:
        """Llama 3 and Phi-3 store what each frequency is divided by, which is how LongRoPE is set."""
        positions, kind = self.get("context_length"), self.get("rope.scaling.type", "linear")
        original = self.get("rope.scaling.original_context_length", positions)
        factor = self.get("rope.scaling.factor", 0) or self.get("rope.scale_linear", 0) or 1
        factor, amplitude = 1 if kind == "none" else factor, self.get("rope.scaling.attn_factor", 1.0)
        rotated = self.get("rope.dimension_count", self.head_dim)
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", 10000.0)}
        if rotated != self.head_dim:
            rope["partial_rotary_factor"] = (rotated + 0.5) / self.head_dim  # transformers rounds the product down
        stored = next((self.tensors[name] for name in ROPE_TENSORS if name in self.tensors), None)
        if kind not in ("none", "linear", "yarn", "longrope") or (kind == "yarn" and (stored or amplitude != 1)):
            raise self.unsupported("rope.scaling.type")
        if kind == "yarn":
            names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor"}
            names |= {"log_multiplier": "mscale_all_dim", "truncate": "truncate"}
            own = {name: self.get(f"rope.scaling.yarn_{key}", None) for key, name in names.items()}
            rope |= {"rope_type": "yarn", "factor": float(factor), "original_max_position_embeddings": original}
            rope |= {"mscale": 1.0, "truncate": self.file.architecture != "gpt-oss"}
            return rope | {name: value for name, value in own.items() if value is not None}
        if not stored and amplitude == 1:
            return rope if factor == 1 else rope | {"rope_type": "linear", "factor": float(factor)}
        divisors = (stored.data().view("float32") * factor).tolist() if stored else [factor] * (rotated // 2)
        if amplitude == 1 and max(divisors) > NEVER and all(own > NEVER for own in divisors[divisors.count(1) :]):
            return rope | {
                "rope_type": "proportional",
                "partial_rotary_factor": (divisors.count(1) + 0.25) / len(divisors),
            }
        rope |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "factor": 1.0}
        end = original if ROPE_TENSORS[2] in self.tensors else positions
        return rope | {"attention_factor": amplitude, "original_max_position_embeddings": end}

    def windows(self, period: int) -> dict[str, Any]:
        window, pattern = (
            self.get("attention.sliding_window", 0),
            self.pattern("attention.sliding_window_pattern", period),
        )
        kinds = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
        return {"layer_types": kinds} | ({"sliding_window": window} if window else {})

    def llama(self, common: dict[str, Any]) -> dict[str, Any]:
        """Mistral and Mixtral go by this architecture too."""
        window = {"sliding_window": self.get("attention.sliding_window", 0) or None}
        if experts := self.get("expert_count", 0):
            return window | {"model_type": "mixtral", "num_local_experts": experts}
        if beta := self.get("attention.temperature_scale", 0):
            span = self.get("rope.scaling.original_context_length")
            growth = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": span}
            return window | {"model_type": "ministral3", "rope_parameters": common["rope_parameters"] | growth}
        return window | {"model_type": "mistral"} if window["sliding_window"] else {}

    def smollm3(self, common: dict[str, Any]) -> dict[str, Any]:
        return {"no_rope_layers": list(map(int, self.pattern("attention.rope_pattern", 4)))}

    def phi3(self, common: dict[str, Any]) -> dict[str, Any]:
        rope, window = common["rope_parameters"], self.get("attention.sliding_window", 0)
        end = rope.get("original_max_position_embeddings", common["max_position_embeddings"])
        return {"sliding_window": window or None, "original_max_position_embeddings": end}

    def qwen2(self, common: dict[str, Any]) -> dict[str, Any]:
        return {}

    qwen3 = qwen2

    def qwen3_moe(self, common: dict[str, Any]) -> dict[str, Any]:
        dense = [layer for layer in self.layers if f"blk.{layer}.ffn_gate_inp.weight" not in self.tensors]
        return self.experts() | {"mlp_only_layers": dense, "norm_topk_prob": self.get("expert_weights_norm", True)}

    def experts(self) -> dict[str, Any]:
        size = self.get("expert_feed_forward_length")
        return {"num_experts": self.get("expert_count"), "moe_intermediate_size": size}

    def qwen3_5_text(self, common: dict[str, Any]) -> dict[str, Any]:
        recurrent = self.pattern("attention.recurrent_layers", self.get("full_attention_interval", 4))
        heads = self.get("ssm.time_step_rank")
        return {
            "layer_types": ["linear_attention" if own else "full_attention" for own in recurrent],
            "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
            "linear_conv_kernel_dim": self.get("ssm.conv_kernel"),
            "linear_num_key_heads": self.get("ssm.group_count"),
            "linear_key_head_dim": self.get("ssm.state_size"),
            "linear_num_value_heads": heads,
            "linear_value_head_dim": self.get("ssm.inner_size") // heads,
        }

    def qwen3_5_moe_text(self, common: dict[str, Any]) -> dict[str, Any]:
        shared = {"shared_expert_intermediate_size": self.get("expert_shared_feed_forward_length")}
        return self.qwen3_5_text(common) | self.experts() | shared

    def gpt_oss(self, common: dict[str, Any]) -> dict[str, Any]:
        if self.get("rope.freq_base_swa", theta := common["rope_parameters"]["rope_theta"]) != theta:
            raise self.unsupported("rope.freq_base_swa")
        size = self.get("expert_feed_forward_length")
        return self.windows(2) | {"num_local_experts": self.get("expert_count"), "intermediate_size": size}

    def gemma(self, common: dict[str, Any]) -> dict[str, Any]:
        local = {"rope_type": "default", "rope_theta": self.get("rope.freq_base_swa", 10000.0)}
        return self.windows(6) | {
            "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local},
            "final_logit_softcapping": self.get("final_logit_softcapping", 0) or None,
        }

    def gemma3_text(self, common: dict[str, Any]) -> dict[str, Any]:
        """Only the 27B, which has 62 layers, scales its scores by other than its head size."""
        size = common["hidden_size"] // common["num_attention_heads"] if len(self.layers) == 62 else self.head_dim
        return self.gemma(common) | {"query_pre_attn_scalar": size}

    def gemma4_text(self, common: dict[str, Any]) -> dict[str, Any]:
        own, local_dim = self.gemma(common), self.get("attention.key_length_swa")
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            if self.get(key, local_dim) != local_dim:
                raise self.unsupported(key)
        full = [layer for layer, kind in enumerate(own["layer_types"]) if kind == "full_attention"]
        local = [layer for layer in self.layers if layer not in full]
        if self.layers[-1] not in full:  # transformers would make it so
            raise self.unsupported("attention.sliding_window_pattern")
        has_values = any(f"blk.{full[0]}.attn_{name}.weight" in self.tensors for name in ("v", "qkv"))
        own |= {
            "head_dim": local_dim,
            "global_head_dim": self.head_dim,
            "num_key_value_heads": self.get("attention.head_count_kv", layers=local),
            "num_global_key_value_heads": self.get("attention.head_count_kv", layers=full),
            "attention_k_eq_v": not has_values,
            "num_kv_shared_layers": self.get("attention.shared_kv_layers", 0),
            "use_double_wide_mlp": self.get("feed_forward_length", layers=full[-1:]) > common["intermediate_size"],
            "hidden_size_per_layer_input": self.get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": common["vocab_size"],
        }
        if self.get("expert_count", 0):
            own |= self.experts() | {"enable_moe_block": True, "top_k_experts": self.get("expert_used_count")}
        return own
