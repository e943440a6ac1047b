"""Read a distilled head from any layout that we know, write it in ours, and check that it suits a target."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path

from torch import Tensor

from draftwood.drafts.eagle3 import difference, update
from draftwood.drafts.eagle3.config import Eagle3Checkpoint, Eagle3Config
from draftwood.drafts.eagle3.exchange import is_published, read_published
from draftwood.drafts.eagle3.token_map import TokenMap
from draftwood.drafts.files.card import (
    CARD_FILE,
    SHIPPED,
    DraftCard,
    fingerprint,
    is_made_for,
    read_card,
    write_card,
)
from draftwood.drafts.files.folder import draft_source
from draftwood.drafts.files.settings import Settings, reading
from draftwood.drafts.files.weights_file import (
    Shapes,
    check_weights,
    from_int8,
    read_tensors,
    refuse_unread,
    split_tensors,
    to_int8,
    write_tensors,
)
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.utils.files import read_json
from draftwood.spec.utils.hub import find

WEIGHTS_FILE = "head.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
VOCABULARY_FILE = "vocabulary.safetensors"  # an adapter's own order of tokens
STORED_KEYS = {"aux_layers": "taps"}  # fields of `Eagle3Config` that a card spells otherwise
VERSION_2_KEYS = {"input_norm", "qk_norm"}
# Of peft's settings: those that only say where the adapter came from, or that another one switches on.
HARMLESS_IN_ADAPTERS = (
    r"auto_mapping|base_model_name_or_path|revision|task_type|peft_version|inference_mode|lora_dropout"
    r"|megatron_core|qalora_group_size"
)
FILE_BYTES = 15_900_000  # a grafted head goes on in head-2.safetensors, so that its files suit a git repository


def is_head(folder: Path) -> bool:
    """Whether the folder holds a head or an adapter for one, as opposed to an ordinary model."""
    if (folder / WEIGHTS_FILE).is_file() or (folder / CARD_FILE).is_file():
        return True
    return (folder / "config.json").is_file() and is_published(read_json(folder / "config.json"))


def load_head(name_or_folder: str | Path, target: Checkpoint | None = None) -> Eagle3Checkpoint:
    """Given the target, a published head that names no taps gets the usual ones. Without it they stay empty."""
    name = draft_source(name_or_folder)
    folder = find(name, pickles=True)
    if not is_head(folder):
        raise UserError(f"{name} is not an EAGLE-3 draft")
    with reading(name):
        # The card decides, since a draft that was copied over another leaves some of that one's files.
        card = read_card(folder)
        if "head" in card:
            return _read_ours(folder, name, card)
        if "base" in card and (folder / "adapter_config.json").is_file():
            return _read_adapter(folder, name, card, target)
        if not (folder / "config.json").is_file():
            raise UserError(f"the draft {name} has no config.json, and its {CARD_FILE} describes no head or adapter")
        return read_published(folder, name, target.architecture.layers if target else None)


def save_head(head: Eagle3Checkpoint, folder: Path) -> None:
    """A head whose card names a shipped `parent` or `donor` is stored as what differs from it."""
    settings = {STORED_KEYS.get(name, name): value for name, value in asdict(head.config).items()}
    settings = {name: value for name, value in settings.items() if value or name not in VERSION_2_KEYS}
    card: DraftCard = head.card | {"label_temperature": head.label_temperature, "head": settings}
    weights = head.weights | {"vocabulary": head.vocabulary.int()}
    if "parent" in card:
        packed = update.pack(head, _shipped(card["parent"], head.name), card["recipe"]["update_mb"] * 1e6)
        write_tensors(folder / WEIGHTS_FILE, {"update": packed})
        write_card(folder, card, 3)
        return
    if not head.token_map:
        write_tensors(folder / WEIGHTS_FILE, to_int8(weights))
        write_card(folder, card, 2 if settings.keys() & VERSION_2_KEYS else 1)
        return
    weights = difference.subtract(weights, _donor_weights(card, head.name))
    weights |= {f"token_map.{name}": tensor for name, tensor in vars(head.token_map).items() if tensor is not None}
    parts = split_tensors(to_int8(weights), FILE_BYTES)
    for number, part in enumerate(parts):
        write_tensors(_weights_file(folder, number), part)
    write_card(folder, card | {"weight_files": len(parts)}, 2)


def _weights_file(folder: Path, number: int) -> Path:
    return folder / (f"head-{number + 1}.safetensors" if number else WEIGHTS_FILE)


def _donor_weights(card: DraftCard, name: str) -> dict[str, Tensor]:
    """The weights that a graft is stored as changes to. Only a shipped donor's are used, since others may move."""
    donor = card.get("donor", {})
    return _shipped(donor, name).weights if donor.get("draft", "").startswith("shipped:") else {}


def _shipped(reference: dict[str, str], name: str) -> Eagle3Checkpoint:
    source = reference["draft"]
    folder = SHIPPED / Path(source.removeprefix("shipped:")).name
    if not is_head(folder) or weights_digest(head := load_head(folder)) != reference["digest"]:
        raise UserError(f"the draft {name} is stored as changes to {source}, which this draftwood does not have")
    return head


def _read_ours(folder: Path, name: str, card: DraftCard) -> Eagle3Checkpoint:
    settings = card.pop("head")
    if settings.get("input_norm") not in (None, "joint", "each"):
        raise UserError(f"the draft {name} has input_norm={settings['input_norm']}, which is not supported")
    stored: dict[str, Tensor] = {}
    for number in range(card.pop("weight_files", 1)):
        part = read_tensors(path := _weights_file(folder, number))
        if twice := part.keys() & stored.keys():
            raise UserError(f"{path} repeats {min(twice)}, so it is not the file that was written with the others")
        stored |= part
    config = Eagle3Config(aux_layers=tuple(settings.pop(STORED_KEYS["aux_layers"])), **settings)
    about = {"name": name, "config": config, "label_temperature": card.pop("label_temperature"), "card": card}
    if "parent" in card:
        packed = stored.pop("update")
        refuse_unread(name, stored)
        return update.unpack(packed, replace(_shipped(card["parent"], name), **about))
    weights = from_int8(stored)
    mapped = {key.removeprefix("token_map."): weights.pop(key) for key in list(weights) if key.startswith("token_map.")}
    return Eagle3Checkpoint(
        **about,
        vocabulary=weights.pop("vocabulary").long(),
        weights=difference.add(weights, _donor_weights(card, name)) if mapped else weights,
        token_map=TokenMap(**mapped) if mapped else None,
    )


def weights_digest(head: Eagle3Checkpoint) -> str:
    """Names one draft's weights, so that an adapter is never merged into another's."""
    parts = (fingerprint(head.weights[name]) for name in ("fc", "q_proj", "down_proj"))
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def _read_adapter(folder: Path, name: str, card: DraftCard, target: Checkpoint | None) -> Eagle3Checkpoint:
    # peft writes every one of its features, and those that are not in use are off.
    settings = Settings(name, {key: value for key, value in read_json(folder / "adapter_config.json").items() if value})
    settings.require(peft_type="LORA", bias="none", init_lora_weights=True)
    rank, modules = settings.get("r", int), settings.get("target_modules", list)
    scale = settings.get("lora_alpha", float) / (rank**0.5 if settings.get("use_rslora", bool, False) else rank)
    settings.refuse_unread(HARMLESS_IN_ADAPTERS)
    source = card["base"]["draft"]
    # A shipped draft lies somewhere else in each installation, and a folder may have moved along with its adapter.
    places = (SHIPPED / source.removeprefix("shipped:"), folder.parent / Path(source).name)
    try:
        base = load_head(next((p for p in places if p != folder and p.is_dir() and is_head(p)), source), target)
    except UserError as error:
        raise UserError(f"the adapter {name} needs its base draft: {error}") from None
    if weights_digest(base) != card["base"]["digest"]:
        raise UserError(f"the adapter {name} was fitted to other weights than those now in {source}")
    tensors, weights = read_tensors(folder / ADAPTER_FILE), dict(base.weights)
    pairs = {module: [f"base_model.model.{module}.lora_{side}.weight" for side in "AB"] for module in modules}
    shapes: Shapes = {}
    for module, (down, up) in pairs.items():
        shapes |= {down: (rank, weights[module].shape[1]), up: (len(weights[module]), rank)}
    check_weights(name, tensors, shapes)
    for module, (down, up) in pairs.items():
        weights[module] = weights[module].float() + scale * tensors[up].float() @ tensors[down].float()
    order = read_tensors(folder / VOCABULARY_FILE)
    vocabulary = order.pop("vocabulary").long()
    refuse_unread(name, order)
    return replace(base, name=name, weights=weights, vocabulary=vocabulary, card=card)


def check_shapes(head: Eagle3Checkpoint, target: Checkpoint) -> None:
    """Raise `UserError` unless the head can run on this target at all."""
    config, layers = head.config, target.architecture.layers
    vocab_size, hidden_size = target.architecture.vocab_size, target.architecture.hidden_size
    if config.target_hidden_size != hidden_size:
        fault = f"it reads hidden states of size {config.target_hidden_size}, not {hidden_size}"
    elif config.vocab_size != vocab_size:
        fault = f"it knows {config.vocab_size} tokens, not {vocab_size}"
    elif not config.aux_layers or not all(0 <= layer <= layers for layer in config.aux_layers):
        fault = f"it reads layers {list(config.aux_layers)} of a model with {layers}"
    elif config.hidden_size != hidden_size and not (head.token_map or {"embed_tokens", "lm_head"} <= set(head.weights)):
        fault = f"it is {config.hidden_size} wide, so it cannot borrow embeddings of size {hidden_size}"
    else:
        return
    raise _mismatch(head, target, fault)


def check_target(head: Eagle3Checkpoint, target: Checkpoint) -> None:
    """Raise `UserError` if the head was made for another model. One for an adapter's base model is fine."""
    check_shapes(head, target)
    # Only a sketch can tell whether a quantised GGUF file holds the card's model.
    can_tell = head.card.get("target", {}).get("sketch" if target.has_blocks else "fingerprint")
    if can_tell and not is_made_for(head.card, target):
        raise _mismatch(head, target, "the shapes match but the weights differ; `draftwood distill --init` refits it")


def _mismatch(head: Eagle3Checkpoint, target: Checkpoint, fault: str) -> UserError:
    made_for = head.card.get("target", {}).get("name", "another model")
    return UserError(f"the draft {head.name} was made for {made_for}, not {target.name}: {fault}")
