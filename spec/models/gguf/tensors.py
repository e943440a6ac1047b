"""A GGUF file's tensors under transformers' names, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.spec.models.gguf.config import ROPE_TENSORS
from draftwood.spec.utils.gguf_file import GgufFile, GgufTensor
from draftwood.verify_kernels.codes import Blocks, Codes, Stored, widened

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
PERMUTED = ("llama", "mistral3", "smollm3")  # their RoPE turns neighbours, where ours turns a head's two halves
ZERO_CENTRED = ("gemma3", "qwen35", "qwen35moe")  # their norms are stored with the 1 added
NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
# Within a block. A key is a module, or one of its tensors.
BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
}
GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
OWN_NAMES = {
    "gemma3": GEMMA_NAMES,
    "gemma4": {
        **GEMMA_NAMES,
        **{f"post_ffw_norm_{index}": f"post_feedforward_layernorm_{index}" for index in (1, 2)},
        **{f"ffn_{part}_exps": f"experts.*.{part}_proj" for part in ("gate", "up", "down")},
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
    "gpt-oss": {
        "ffn_gate_inp": "mlp.router",
        **{f"ffn_{part}_exps.weight": "mlp.experts.gate_up_proj" for part in ("gate", "up")},
        **{f"ffn_{part}_exps.bias": "mlp.experts.gate_up_proj_bias" for part in ("gate", "up")},
        "ffn_down_exps.weight": "mlp.experts.down_proj",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}


@dataclass(frozen=True, eq=False)
class Place:
    """Where one of our tensors lies in a file."""

    tensor: GgufTensor
    expert: int | None = None
    span: slice | None = None  # its rows, where the file joins it with others
    rows: Tensor | None = None  # where the file has each of our rows within those, and each of our columns
    columns: Tensor | None = None
    restore: Callable[[Tensor], Tensor] | None = None
    odd_rows: "Place | None" = None  # gpt-oss has a gate and its up projection in turn
    kept: bool = False  # whether its MXFP4 goes to the kernels as it is

    def weight(self, expert: int | None = None) -> Stored:
        """Mapped from the file, where it needs no change."""
        weight = self.rows_of(self.expert if expert is None else expert)
        if self.odd_rows:
            weight = interleaved(weight, self.odd_rows.rows_of(expert))
        for rows in (self.span, self.rows):
            weight = weight if rows is None else weight[rows]
        weight = weight if self.columns is None else weight[:, self.columns]
        if self.kept and isinstance(weight, Blocks) and weight.kind == "MXFP4":
            scales = (torch.from_numpy(weight.data[:, ::17]).float() - 127).exp2()  # a byte, then 32 nibbles
            return Codes("mxfp4", (weight.widened() / scales.repeat_interleave(32, 1)).half(), scales, None, 32)
        return self.restore(widened(weight)) if self.restore else weight

    def tensor_as_stored(self) -> Tensor:
        return torch.from_numpy(self.tensor.data()).view(FLOATS.get(self.tensor.kind, torch.int8))

    def rows_of(self, expert: int | None) -> Tensor | Blocks:
        data, kind = self.tensor.data(), self.tensor.kind
        data = data if expert is None else data[expert]
        if kind in FLOATS:
            return torch.from_numpy(data).view(FLOATS[kind])
        blocks = Blocks(kind, data.reshape(-1, data.shape[-1]), self.tensor.shape[-1])
        return blocks if data.ndim == 2 else blocks.widened().view(*data.shape[:-1], -1)


def interleaved(even: Tensor | Blocks, odd: Tensor | Blocks) -> Tensor | Blocks:
    if isinstance(even, Blocks) and isinstance(odd, Blocks) and even.kind == odd.kind:
        return replace(even, data=np.stack([even.data, odd.data], 1).reshape(2 * len(even), -1))
    return torch.stack([widened(even), widened(odd)], 1).flatten(0, 1)


def list_places(file: GgufFile, config: Any) -> dict[str, Place]:
    """By our names. A tensor that has none keeps the file's, and is refused by it once the model has loaded."""
    check_kinds(file)
    layout, places = Layout(file.architecture, config), dict[str, Place]()
    for tensor in sorted(file.tensors.values(), key=lambda tensor: tensor.name):  # a gate before its up projection
        for name, place in layout.places(tensor) if tensor.name not in ROPE_TENSORS else ():
            if (earlier := places.get(name)) and "gate_up_proj" not in name:
                raise UserError(f"it holds both {earlier.tensor.name} and {tensor.name}, which name one tensor")
            places[name] = replace(earlier, odd_rows=place) if earlier else place
    return places


def check_kinds(file: GgufFile) -> None:
    for tensor in {tensor.kind: tensor for tensor in file.tensors.values() if tensor.is_quantized}.values():
        try:
            Blocks(tensor.kind, np.zeros((1, tensor.row_bytes), np.uint8), tensor.shape[-1]).widened()
        except NotImplementedError:
            raise UserError(f"{tensor.name} is stored as {tensor.kind}, which the gguf package cannot decode") from None


class Layout:
    def __init__(self, architecture: str, config: Any) -> None:
        self.architecture, self.config = architecture, config
        self.names = BLOCK_NAMES | OWN_NAMES.get(architecture, {})

    def places(self, tensor: GgufTensor) -> Iterator[tuple[str, Place]]:
        block = re.fullmatch(r"blk\.(\d+)\.(.+)", tensor.name)
        layer, stored = (int(block[1]), block[2]) if block else (0, tensor.name)
        for part, span in self.parts(layer, stored, tensor.shape):
            module, dot, own = part.rpartition(".")
            if module in NAMES:
                name = NAMES[module] + dot + own
            elif block and (part in self.names or module in self.names):
                name = f"model.layers.{layer}.{self.names.get(part) or self.names[module] + dot + own}"
            else:
                name = tensor.name
            place = Place(tensor, span=span, kept=self.architecture == "gpt-oss")
            if own in ("weight", "bias") or not module:  # any other part is refused by name, once the model has loaded
                place = self.undone(module or part, place)
            if "*" in name:
                yield from ((name.replace("*", str(i)), replace(place, expert=i)) for i in range(tensor.shape[0]))
            else:
                yield name, place

    def parts(self, layer: int, stored: str, shape: tuple[int, ...]) -> list[tuple[str, slice | None]]:
        """The converter may join tensors that have one input. These are their own names, and their rows."""
        module, dot, own = stored.rpartition(".")
        config, kinds = self.config, getattr(self.config, "layer_types", None) or ()
        recurrent = layer < len(kinds) and kinds[layer] == "linear_attention"
        if module == "ffn_gate_up_exps":
            sizes = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), shape[1] // 2)
        elif module == "attn_qkv" and not recurrent and self.architecture != "phi3":
            config = config.per_layer_config[layer] if self.architecture == "gemma4" else config
            size = config.num_key_value_heads * config.head_dim
            sizes = {"attn_q": shape[0] - 2 * size, "attn_k": size, "attn_v": size}
        elif module == "attn_qkv_gate" and recurrent:
            size = config.linear_num_value_heads * config.linear_value_head_dim
            sizes = {"attn_qkv": shape[0] - size, "attn_gate": size}
        elif module == "ssm_beta_alpha":
            sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), shape[0] // 2)
        else:
            return [(stored, None)]
        ends = np.cumsum(list(sizes.values())).tolist()
        return [(name + dot + own, slice(end - sizes[name], end)) for name, end in zip(sizes, ends, strict=True)]

    def undone(self, module: str, place: Place) -> Place:
        config = self.config
        if module in ("attn_q", "attn_k") and self.architecture in PERMUTED:
            heads = config.num_attention_heads if module == "attn_q" else config.num_key_value_heads
            rows = range(place.tensor.shape[0])[place.span or slice(None)]
            return replace(place, rows=torch.arange(len(rows)).view(heads, -1, 2).mT.flatten())
        if module.endswith("norm") and module != "ssm_norm" and self.architecture in ZERO_CENTRED:
            return replace(place, restore=less_one)
        if module == "ffn_gate_inp_shexp":
            return replace(place, restore=as_row)
        if not hasattr(config, "linear_num_key_heads"):
            return place
        # The file has the first value head of every key head, then the second of each. We keep each one's together.
        size, keys = config.linear_value_head_dim, 2 * config.linear_num_key_heads * config.linear_key_head_dim
        heads = torch.arange(config.linear_num_value_heads).view(-1, config.linear_num_key_heads).T.flatten()
        values = (heads[:, None] * size + torch.arange(size)).flatten()
        channels = torch.cat([torch.arange(keys), keys + values])
        changes: dict[str, dict[str, Any]] = {
            "attn_qkv": {"rows": channels},
            "attn_gate": {"rows": values},
            **{name: {"rows": heads} for name in ("ssm_alpha", "ssm_beta", "ssm_dt")},
            "ssm_a": {"rows": heads, "restore": log_of_rate},
            "ssm_conv1d": {"rows": channels, "restore": as_filters},
            "ssm_out": {"columns": values},
        }
        return replace(place, **changes.get(module, {}))


def less_one(norm: Tensor) -> Tensor:
    return norm.float() - 1


def as_row(gate: Tensor) -> Tensor:
    return gate.view(1, -1)


def log_of_rate(negated: Tensor) -> Tensor:
    return negated.float().neg().log()


def as_filters(taps: Tensor) -> Tensor:
    return taps[:, None]
