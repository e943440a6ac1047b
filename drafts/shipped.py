"""The drafts that come with draftwood."""

from pathlib import Path

from draftwood.drafts.card import CARD_FILE, read_card
from draftwood.drafts.eagle3.checkpoint import SHIPPED, target_fingerprint
from draftwood.spec.models.checkpoint import Checkpoint


def shipped_draft(target: Checkpoint) -> Path | None:
    """The draft made for these weights, whatever name or folder they go by."""
    wanted = target_fingerprint(target)
    folders = sorted(card.parent for card in SHIPPED.glob(f"*/{CARD_FILE}"))
    return next((folder for folder in folders if read_card(folder)["target"]["fingerprint"] == wanted), None)
