"""What to try if a model's present draft proves poor."""

from draftwood.drafts.files.card import read_card, shipped_draft
from draftwood.drafts.files.folder import draft_source
from draftwood.drafts.loader import draft_inside, kind_at
from draftwood.spec.config import EngineConfig
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.utils.hub import find


def remedy(config: EngineConfig, target: Checkpoint) -> str | None:
    """`auto`, to serve the model's own draft; `adapt`, to fit the serving head to the traffic; or `distill`.

    None where the user has fixed the trees, or the model gives a head no states.
    """
    if config.draft == "off" or config.tree_rows or not target.architecture.blocks:
        return None
    shipped = shipped_draft(target)
    if config.draft == "auto":
        return "adapt" if shipped else "distill"
    if config.draft == "lookup" or not kind_at(source := draft_source(config.draft)).trainable():
        return "auto" if shipped or draft_inside(target) else "distill"
    folder = find(source, weights=False)
    card = read_card(folder)
    trained_on = card.get("base") or card.get("lineage")  # such a head is likely to beat the one that it came from
    return "auto" if shipped and not trained_on and not folder.samefile(shipped) else "adapt"
