"""Block drafts as z-lab, DeepSpec, SpecForge, ModelOpt and speculators publish them."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from draftwood.drafts.block.convolution import ConvolutionConfig
from draftwood.drafts.files.settings import PLAIN_LAYER, Settings, reading
from draftwood.drafts.files.weights_file import (
    Shapes,
    output_tokens,
    read_published_tensors,
    refuse_unread,
    weight_shapes,
)
from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.families.llama import decoder, mlp
from draftwood.spec.models.families.qwen3 import normed_attention
from draftwood.spec.models.generation_config import GenerationConfig
from draftwood.spec.models.layers.weights import Projection
from draftwood.spec.models.quantization import Quantization
from draftwood.spec.models.tensor_names import cannot_matter, our_name
from draftwood.spec.utils.files import read_json
from draftwood.spec.utils.hub import find
from draftwood.verify_kernels.batch import MAX_TREE_ROWS

SECTIONS = ("transformer_layer_config", "eagle_config", "dflash_config", "dspark_config")
LAYER_KEYS = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"), int),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "max_position_embeddings"), int),
    **{"hidden_act": str, "rms_norm_eps": float, "attention_bias": bool},
}
SUPPORTED = PLAIN_LAYER | {"attention_value_scale": 1, "pure_draft_prefix_len": 0, "attention_mode": "gqa"}
RENAMES = ((r"^(layers|norm|embed_tokens)\.", r"model.\1."), (r"_codebook$", "_codebook.weight"))


@dataclass
class HeldCheckpoint(Checkpoint):
    """Its tensors are in memory, so its files may change. It notes which are asked for."""

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def stored(self, name: str) -> Tensor | None:
        self.asked.add(name)
        return self.tensors.get(name)


class Transition(NamedTuple):
    """A low-rank bias on a depth's logits from the token before: DSpark's Markov head, or DFlash 2's selector."""

    rank: int
    predecessors: str  # the tables' names
    successors: str
    gate: Projection | None = None  # of the depth's hidden state; it multiplies the predecessor's code
    top_k: int | None = None  # only that many of the logits, the best before the bias, are candidates


@dataclass(frozen=True, kw_only=True)
class BlockCheckpoint:
    weights: HeldCheckpoint  # Qwen3's layers, and the weights around them
    aux_layers: tuple[int, ...]  # the target's layers whose inputs make the context's keys and values
    block_size: int  # the last token, and then masks
    mask_token: int
    first_guess: int  # the row of a block that guesses the next token
    causal: tuple[bool, ...]  # for each layer. Otherwise a row sees its whole block
    output_tokens: Tensor  # the target's id for each row of `lm_head`, its own or the target's
    convolutions: tuple[tuple[ConvolutionConfig, ...], ...]  # for each layer, one for each sublayer, or none at all
    transition: Transition | None
    embedding_scale: float
    logit_scale: float
    logit_soft_cap: float | None


def is_block_draft(folder: Path) -> bool:
    if not (folder / "config.json").is_file():
        return False
    config = read_json(folder / "config.json")
    return "dflash_config" in config or bool(re.search("dflash|dspark", _kind(config)))


def read_block_draft(name: str, target: Checkpoint) -> BlockCheckpoint:
    with reading(name):
        draft = _read(read_json(find(name, weights=False) / "config.json"), name, target)
        _check_weights(draft)
    return draft


def _kind(config: dict[str, Any]) -> str:
    return f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()


def _read(raw: dict[str, Any], name: str, target: Checkpoint) -> BlockCheckpoint:
    outer = {key: value for key, value in raw.items() if key not in (*SECTIONS, "quantization_config", "quantization")}
    settings = Settings(name, outer, *(raw.get(key) or {} for key in SECTIONS))
    get, quantization = settings.get, Quantization.of(raw, name, find(name, weights=False))
    is_dspark = (get("projector_type", str, "") == "dspark") or "dspark" in _kind(raw)
    kind = "dspark" if is_dspark else "dflash2" if "dflash2" in _kind(raw) else "dflash"
    by_speculators = "speculators_model_type" in raw
    settings.require(speculators_model_type=kind, projector_type=kind, **SUPPORTED)
    # The row of the last token guesses the next in DSpark. SpecForge's DSpark ignores `shift_label`.
    from_anchor = get("shift_label", bool, False) or is_dspark
    from_anchor = get("sample_from_anchor", bool, not get("dspark_bonus_anchor", bool, not from_anchor))
    if not 2 <= (block_size := get("block_size", int, 16)) <= MAX_TREE_ROWS // 2:
        raise UserError(f"the draft {name} has block_size={block_size}, and 2 to {MAX_TREE_ROWS // 2} are supported")
    windows, causal = _attention(settings, block_size, causal_windows=not (by_speculators and kind == "dflash2"))
    shape, aux_layers = _architecture(settings, windows), _aux_layers(settings, target.architecture.layers)
    settings.require(target_hidden_size=shape.hidden_size, v_head_dim=shape.attentions[0].head_dim)
    mask_token, stated_rows = get("mask_token_id", int), get("draft_vocab_size", int, None)
    embedding_scale, soft_cap = get("input_embedding_scale", float, 1), get("final_logit_softcapping", float, 0)
    logit_scale = get("output_multiplier", float, 1) * get("logit_scale", float, 1)
    _check_target(name, shape, aux_layers, mask_token, target)
    convolutions, transition = _convolutions(settings, kind, shape, block_size), _transition(settings, kind, shape)
    settings.refuse_unread()

    folder = find(name, pickles=True)
    tensors = read_published_tensors(folder, name, lambda stored: our_name(stored, shape))
    offsets, files = tensors.pop("d2t", None), {key: (folder, key) for key in tensors}
    weights = HeldCheckpoint(
        name, folder, folder, shape, GenerationConfig(), files, quantization=quantization, tensors=tensors
    )
    own_rows = weights.weight("lm_head.weight").shape[0] if weights.has("lm_head.weight") else None
    tokens = output_tokens(name, offsets, own_rows, stated_rows, shape.vocab_size)
    if transition and transition.gate and tokens.tolist() != list(range(shape.vocab_size)):
        raise UserError(f"the draft {name} has both d2t and a candidate selector, which is not supported")
    # z-lab and ModelOpt call the target's embedding layer, which in Gemma scales its rows. speculators copies the rows.
    if not (by_speculators or weights.has(f"{shape.embedding}.weight")):
        embedding_scale *= target.architecture.embedding_scale
    return BlockCheckpoint(
        weights=weights,
        aux_layers=aux_layers,
        block_size=block_size,
        mask_token=mask_token,
        first_guess=0 if from_anchor else 1,
        causal=causal,
        output_tokens=tokens,
        convolutions=convolutions,
        transition=transition,
        embedding_scale=float(embedding_scale),
        logit_scale=float(logit_scale),
        logit_soft_cap=float(soft_cap) or None,
    )


def _convolutions(
    settings: Settings, kind: str, shape: Architecture, block_size: int
) -> tuple[tuple[ConvolutionConfig, ...], ...]:
    """As in SGLang, a draft that is called DFlash may have either of DFlash 2's parts."""
    if kind == "dspark" or (kind == "dflash" and not settings.get("conv_kernel_size", int, 0)):
        return ()
    taps, group_size = _count(settings, "conv_kernel_size", block_size), settings.get("conv_group_size", int)
    if group_size < 1 or shape.hidden_size % group_size:
        raise UserError(f"conv_group_size={group_size} of the draft {settings.name} does not divide its hidden_size")

    def around(layer: str, module: str, norm: str) -> ConvolutionConfig:
        own = replace(shape.norm, weight=f"{layer}.{norm}.weight")
        return ConvolutionConfig(f"{layer}.{module}", own, taps, shape.hidden_size // group_size, block_size)

    return tuple(
        (around(layer, "attention_conv", "input_layernorm"), around(layer, "mlp_conv", "post_attention_layernorm"))
        for layer in (f"model.layers.{index}" for index in range(shape.layers))
    )


def _transition(settings: Settings, kind: str, shape: Architecture) -> Transition | None:
    if kind == "dflash2" or (kind == "dflash" and settings.get("selector_rank", int, 0)):
        settings.require(markov_rank=0)
        rank, top_k = (_count(settings, key, shape.vocab_size) for key in ("selector_rank", "selector_top_k"))
        before, after = (f"candidate_selector.{side}_codebook.weight" for side in ("predecessor", "successor"))
        gate = Projection.whole("candidate_selector.hidden_projection", rank, shape.hidden_size)
        return Transition(rank, before, after, gate, top_k)
    settings.get("markov_head_type", str, None)  # without a head, any is fine
    if not (rank := settings.get("markov_rank", int, 256 if kind == "dspark" else 0)):
        return None
    settings.require(markov_head_type="vanilla")
    return Transition(rank, "markov_head.markov_w1.weight", "markov_head.markov_w2.weight")


def _count(settings: Settings, key: str, most: int) -> int:
    if not 1 <= (count := settings.get(key, int)) <= most:
        raise UserError(f"the draft {settings.name} has {key}={count}, and 1 to {most} are supported")
    return count


def _attention(settings: Settings, block_size: int, causal_windows: bool) -> tuple[list[int | None], tuple[bool, ...]]:
    """Each layer's window, and whether it is causal, as vLLM resolves them."""
    get, sliding = settings.get, settings.sliding(settings.get("num_hidden_layers", int))
    stated = get("is_causal", bool, get("causal", bool, None))
    causal_windows = not get("sliding_window_non_causal", bool, not causal_windows)
    causal = tuple(slides and causal_windows if stated is None else stated for slides in sliding)
    if get("use_swa", bool, False) and not any(sliding):
        sliding = [True] * len(sliding)
    window = get("swa_window_size", int, get("sliding_window", int, 0))
    if any(sliding) and window < block_size:
        raise UserError(f"the draft {settings.name} needs a swa_window_size or sliding_window of {block_size} or more")
    return [window if slides else None for slides in sliding], causal


def _aux_layers(settings: Settings, target_layers: int) -> tuple[int, ...]:
    """speculators and vLLM number layers by their inputs, as we do. The others number them by their outputs."""
    gaps = settings.get("num_hidden_layers", int) - 1
    spread = [round(1 + i * (target_layers - 4) / gaps) for i in range(gaps + 1)] if gaps else [target_layers // 2]
    keys = {"aux_hidden_state_layer_ids": 0, "target_layer_ids": 1, "eagle_aux_hidden_state_layer_ids": 0}
    stated = [settings.layers(key, shift) for key, shift in keys.items()]
    return next(filter(None, stated), tuple(layer + 1 for layer in spread))


def _architecture(settings: Settings, windows: list[int | None]) -> Architecture:
    from transformers import Qwen3Config

    stated = {key: settings.get(key, kind) for key, kind in LAYER_KEYS.items() if key in settings.values}
    config = Qwen3Config(**stated, rope_parameters=settings.rope())

    def block(layer: int) -> BlockConfig:
        return BlockConfig(normed_attention(config, layer, windows[layer]), mlp(config, layer))

    return replace(decoder(config, block), renames=RENAMES)


def _check_target(name: str, own: Architecture, aux_layers: tuple[int, ...], mask: int, target: Checkpoint) -> None:
    theirs = target.architecture
    if (own.hidden_size, own.vocab_size) != (theirs.hidden_size, theirs.vocab_size):
        fault = f"it has {own.vocab_size} tokens and hidden states of size {own.hidden_size}"
    elif not all(0 <= layer <= theirs.layers for layer in aux_layers):
        fault = f"it reads layers {list(aux_layers)} of a model with {theirs.layers}"
    elif not 0 <= mask < theirs.vocab_size:
        fault = f"its mask_token_id is {mask}"
    else:
        return
    raise UserError(f"the draft {name} was made for another model than {target.name}: {fault}")


def _check_weights(draft: BlockCheckpoint) -> None:
    """Ask for each weight that `BlockModel` will, which checks its shape. No other may be left."""
    weights, shape, transition = draft.weights, draft.weights.architecture, draft.transition
    hidden, outputs = shape.hidden_size, len(draft.output_tokens)
    tables = {f"{shape.embedding}.weight": (shape.vocab_size, hidden), "lm_head.weight": (outputs, hidden)}
    shapes: Shapes = {key: size for key, size in tables.items() if weights.has(key)}
    shapes |= {"fc.weight": (hidden, len(draft.aux_layers) * hidden), "hidden_norm.weight": (hidden,)}
    if transition:
        rank, predecessors, successors, gate, _ = transition
        shapes |= {predecessors: (shape.vocab_size, rank), successors: (outputs, rank)} | weight_shapes(gate)
    shapes |= {key: size for layer in draft.convolutions for each in layer for key, size in each.shapes.items()}
    for key, size in (shapes | weight_shapes((shape.norm, shape.blocks))).items():
        weights.weight(key, *size)
    unread = weights.tensors.keys() - weights.asked
    refuse_unread(weights.name, (key.removeprefix("model.") for key in unread if not cannot_matter(key, shape)))
