"""The tensors in a checkpoint's files: where each lies, what we call it, and which cannot matter."""

import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.utils.files import read_json

# Before a multimodal checkpoint's text model, in the layouts of transformers 4.51 and later.
TEXT_MODEL_PREFIXES = (
    (r"^model\.(language_model|text_model)\.(model\.)?", "model."),
    (r"^language_model\.(?=model\.|lm_head\.)", ""),
    (r"^language_model\.", "model."),
)
CANNOT_MATTER = {
    "they read images and sound": r"^(model\.)?(visual|vision_(tower|model|embedder)|audio_tower|embed_(vision|audio)"
    r"|multi_modal_projector|connector|image_newline)(\.|$)",
    "they follow from the config": r"rotary_emb\.(\w*inv_freq|cos_cached|sin_cached)$"
    r"|\.(attn|attention)\.(masked_)?bias$|\.(causal_mask|position_ids|weight_shape)$",
    "they round activations and keys": r"\.[kv]_proj\.[kv]_bias$"
    r"|\.(activation|input|output|[qkv]|kv|prob)_(scale|global_scale|zero_point)(_ub)?$"
    r"|\.(input|[qkv]_bmm)_quantizer\._amax$",
    "they are left over from training": r"^v_head\.|\._extra_state$",
    "they only draft": r"^(model\.)?(mtp|medusa_head)\.",
}


def our_name(stored: str, architecture: Architecture) -> str:
    for pattern, ours in TEXT_MODEL_PREFIXES:
        stored = re.sub(pattern, ours, stored)
    return architecture.renamed(stored)


def cannot_matter(name: str, architecture: Architecture) -> bool:
    """Whether the logits are the same without this tensor. `name` is ours."""
    return any(re.search(pattern, name) for pattern in (*CANNOT_MATTER.values(), *architecture.unused))


def by_our_names(places: dict[str, Path], architecture: Architecture, name: str) -> dict[str, tuple[Path, str]]:
    """Each tensor's file, and its name there."""
    files: dict[str, tuple[Path, str]] = {}
    for stored, path in places.items():
        if (twin := files.setdefault(our_name(stored, architecture), (path, stored))[1]) != stored:
            raise UserError(f"{name} holds both {twin} and {stored}, which name one tensor")
    return files


def list_tensors(folder: Path, name: str, file_name: str | None = None) -> dict[str, Path]:
    """As in transformers, a single file comes before an index, which may be left over from an earlier save."""
    whole = folder / (file_name or "model.safetensors")
    names: Any = {}  # the index's file for each tensor
    index = whole if whole.suffix == ".json" else folder / "model.safetensors.index.json"
    if whole != index and (file_name or whole.exists()):
        files = [whole]
    elif index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(file, str) for file in names.values()):
            raise UserError(f"the weight_map in {index.name} of {name} must map each tensor to a file")
        files = sorted({folder / file for file in names.values()})
    else:
        files = sorted(folder.glob("model*.safetensors"))
    if not files and (file := min(folder.glob("*.gguf"), default=None)):
        raise UserError(f"{name} has no safetensors weights; name a GGUF file in it, such as {file}")
    if not files:
        raise UserError(f"{name} has no safetensors weights; load it in transformers and `save_pretrained` it")
    places: dict[str, Path] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                keys = file.keys()
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {path.name} of {name}: {error}") from None
        for key in keys:
            if key in places and key not in names:
                raise UserError(f"both {places[key].name} and {path.name} of {name} hold {key}; remove the stale one")
            places[key] = folder / names[key] if key in places else path
    return places
