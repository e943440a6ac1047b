"""A draft's card: which model it is for, how it was made and what it measured. Shipped drafts are found by theirs."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from draftwood.drafts.files.sketch import is_rounded_copy
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.utils.files import check_version, read_json
from draftwood.verify_kernels.codes import Table, widened

# A draft is written as the lowest that fits it. 2 brought grafts and more norms; 3 brought updates.
FORMAT_VERSION = 3
SHIPPED = Path(__file__).parents[1] / "weights"
CARD_FILE = "card.json"
# What loading one of our drafts reads. Its folder may also hold logs, and digests of its prompts.
DRAFT_FILES = (
    *(CARD_FILE, "head.safetensors", "head-[0-9]*.safetensors"),
    *("adapter_config.json", "adapter_model.safetensors", "vocabulary.safetensors"),
)

DraftCard = dict[str, Any]


def fingerprint(embedding: Table) -> str:
    """Tell models of one shape apart.

    Only signs are hashed, so a copy in another precision keeps its fingerprint. Training flips a few of them.
    """
    rows = widened(embedding[:: max(1, len(embedding) // 1024)])
    return hashlib.sha256(np.packbits(rows.float().signbit().cpu().numpy()).tobytes()).hexdigest()[:16]


def read_card(folder: Path) -> DraftCard:
    """The folder's card. Other people's checkpoints have none, which gives an empty one."""
    path = folder / CARD_FILE
    if not path.is_file():
        return {}
    card = read_json(path)
    check_version(card, FORMAT_VERSION, path)
    for name in ("target", "data", "recipe", "acceptance", "base", "donor", "parent"):
        if not isinstance(card.get(name, {}), dict):
            raise UserError(f"`{name}` in {path} must be a JSON object")
    if not all(isinstance(value, str | None) for value in map(card.get("target", {}).get, ("name", "fingerprint"))):
        raise UserError(f"the target's name and fingerprint in {path} must be text")
    if not isinstance(card.get("lineage", []), list):
        raise UserError(f"`lineage` in {path} must be a list")
    return card


def write_card(folder: Path, card: DraftCard, version: int = 1) -> None:
    text = json.dumps({"format_version": version} | card | {"format_version": version}, indent=2, ensure_ascii=False)
    (folder / CARD_FILE).write_text(text + "\n", encoding="utf-8")


def target_fingerprint(target: Checkpoint) -> str:
    return fingerprint(target.base.token_table())


def is_made_for(card: DraftCard, target: Checkpoint) -> bool:
    made_for = card["target"]
    return made_for.get("fingerprint") == target_fingerprint(target) or is_rounded_copy(made_for.get("sketch"), target)


def shipped_cards() -> dict[Path, DraftCard]:
    return {path.parent: read_card(path.parent) for path in sorted(SHIPPED.glob(f"*/{CARD_FILE}"))}


def shipped_drafts(target: Checkpoint) -> list[Path]:
    """The drafts made for these weights, whatever name or folder they go by. The newest has the most ancestors."""
    size = target.architecture.vocab_size  # an adapter may have added tokens
    cards = sorted(shipped_cards().items(), key=lambda each: -len(each[1].get("lineage", [])))
    return [folder for folder, card in cards if card["head"]["vocab_size"] == size and is_made_for(card, target)]


def shipped_draft(target: Checkpoint) -> Path | None:
    return next(iter(shipped_drafts(target)), None)
