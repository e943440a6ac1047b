"""What a draft's files say of it, as rows for a table or a model card."""

from pathlib import Path
from typing import Any

from draftwood.drafts.files.card import CARD_FILE, DRAFT_FILES, SHIPPED, DraftCard, read_card
from draftwood.drafts.loader import kind_at
from draftwood.drafts.trainable import TrainableDraft
from draftwood.spec.errors import UserError

LIST_HEADER = ("Draft", "Target", "Kind", "MB")


def resolve(name: str) -> str:
    """A shipped draft goes by the name that `list` shows, as in the cards that refer to it."""
    if not name.startswith("shipped:"):
        return name
    if (folder := SHIPPED / name.removeprefix("shipped:")) not in drafts_in(SHIPPED):
        raise UserError(f"there is no draft {name}; `draftwood drafts list` shows those that ship")
    return str(folder)


def drafts_in(folder: Path) -> list[Path]:
    """The folder itself if it is a draft, and the drafts directly inside it."""
    if not folder.is_dir():
        raise UserError(f"there is no folder {str(folder)!r}")
    return [card.parent for pattern in (CARD_FILE, f"*/{CARD_FILE}") for card in sorted(folder.glob(pattern))]


def draft_files(folder: Path) -> list[Path]:
    return [path for pattern in DRAFT_FILES for path in sorted(folder.glob(pattern))]


def list_row(folder: Path) -> tuple[str | None, ...]:
    name = f"shipped:{folder.name}" if folder.parent == SHIPPED else str(folder)
    try:
        card, trainable = read_card(folder), kind_at(str(folder)).trainable()
    except UserError as error:  # one damaged draft must not hide the others
        return name, None, str(error), None
    megabytes = sum(path.stat().st_size for path in draft_files(folder)) / 1e6
    title = trainable.title if trainable else "unknown"
    return name, card.get("target", {}).get("name"), kind_of(card, title), f"{megabytes:.1f}"


def kind_of(card: DraftCard, title: str) -> str:
    if "base" in card:
        return f"adapter for {card['base'].get('draft', 'a local draft')}"
    if "parent" in card:
        return f"update of {card['parent'].get('draft')}"
    return f"graft of {card['donor'].get('draft', 'a local draft')}" if "donor" in card else f"{title} head"


def facts_of(draft: TrainableDraft, card: DraftCard) -> dict[str, str]:
    """Facts that the card lacks are left out. Other people's checkpoints have no card."""
    target, data, acceptance = (card.get(name, {}) for name in ("target", "data", "acceptance"))
    facts: dict[str, Any] = {
        "Kind": kind_of(card, draft.title),
        "Target": target.get("name"),
        "Target's fingerprint": target.get("fingerprint"),
        "Digest of the weights": draft.digest,
        **draft.facts(),
        "Made by": card.get("made_by"),
        "Answer tokens trained on": data.get("answer_tokens"),
        "Prompt tokens trained on": data.get("prompt_tokens") or None,
        "Held-out tokens per step, chain of 5": acceptance.get("chain_tokens"),
        "The same before training": _chain_tokens(acceptance.get("before")),
        "The same with lookup alone": _chain_tokens(acceptance.get("lookup")),
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


def _chain_tokens(summary: object) -> object:
    return summary.get("chain_tokens") if isinstance(summary, dict) else None
