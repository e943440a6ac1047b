"""Which folder a draft's name stands for."""

from pathlib import Path

from draftwood.drafts.files.card import CARD_FILE
from draftwood.spec.errors import UserError
from draftwood.spec.utils.hub import find
from draftwood.spec.utils.sources import last_folder_with

DESCRIPTIONS = (CARD_FILE, "config.json", "adapter_config.json")


def draft_source(name: str | Path) -> str:
    """The name itself, or for a folder of `--learn`, its newest version. Refuses a folder that holds no draft."""
    folder = find(name, weights=False)
    if folder.is_file() or (folder / CARD_FILE).is_file() or (folder / "config.json").is_file():
        return str(name)
    if versions := [card.parent for card in folder.glob(f"versions/*/{CARD_FILE}") if card.parent.name.isdecimal()]:
        return str(max(versions, key=lambda version: int(version.name)))
    if (folder / "learn.json").is_file():
        raise UserError(f"{name} has not learned a draft yet; pass it as --learn, with --draft auto")
    if (folder / "unfinished").is_dir():
        raise UserError(f"the draft {name} is unfinished; repeat its `draftwood distill` command to finish it")
    if any((folder / ours).is_file() for ours in ("head.safetensors", "vocabulary.safetensors")):
        raise UserError(f"the draft {name} has no {CARD_FILE}")
    if (folder / "adapter_config.json").is_file():
        return str(name)
    if last := last_folder_with(folder, [f"[!.]*/{described}" for described in DESCRIPTIONS]):
        raise UserError(f"{name} holds no draft of its own; name a folder in it, such as {last}")
    raise UserError(f"{name} holds no draft: it has neither {CARD_FILE} nor config.json")
