"""Start a target's first draft from a shipped head, grafted onto it."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from draftwood.drafts.card import CARD_FILE, read_card
from draftwood.drafts.eagle3.checkpoint import SHIPPED, check_target, load_head, target_fingerprint, weights_digest
from draftwood.drafts.eagle3.config import Eagle3Checkpoint
from draftwood.drafts.eagle3.graft import Graft, Text
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import Model
from draftwood.training.data.shards import Entry, count_answer_tokens, read_example
from draftwood.training.student import reference_to
from draftwood.verify_kernels.backends import load_kernels

MOST_POSITIONS = 200_000  # more hardly changes a linear fit


def find_donor(name: str, target: Checkpoint) -> Eagle3Checkpoint | None:
    """`auto` is the widest shipped head that is no wider than the target, no graft, and not the target's own."""
    if name == "none":
        return None
    if name != "auto":
        donor = load_head(name)
        if donor.token_map or {"embed_tokens", "lm_head"} & donor.weights.keys() or "target" not in donor.card:
            raise UserError(f"{name} cannot be a donor: only a head that was distilled from nothing can")
        return donor
    own, widths = target_fingerprint(target), {}
    for folder in sorted(path.parent for path in SHIPPED.glob(f"*/{CARD_FILE}")):
        card = read_card(folder)
        width = card["head"]["hidden_size"]
        if "donor" not in card and card["target"]["fingerprint"] != own and width <= target.architecture.hidden_size:
            widths[folder] = width
    return load_head(max(widths, key=widths.__getitem__)) if widths else None


def open_donor_model(donor: Eagle3Checkpoint) -> Checkpoint:
    """The model that the donor was trained for, downloaded if need be."""
    model = Checkpoint.open(donor.card["target"]["name"])
    check_target(donor, model)
    return model


def graft(
    donor: Eagle3Checkpoint,
    target: Checkpoint,
    aux_layers: tuple[int, ...],
    entries: list[Entry],
    device: torch.device,
    seconds: float = float("inf"),
) -> Eagle3Checkpoint:
    """`seconds` bounds the reading of `entries`, which is most of the work."""
    threads, model = torch.get_num_threads(), open_donor_model(donor)
    kernels = load_kernels("auto", str(device) if device.type == "cuda" else "cpu", model.architecture.dtype, threads)
    torch.set_num_threads(threads)  # CPU kernels leave torch with one, and the regression needs them all
    fitter = Graft(donor, Model(model, kernels, donor.config.max_positions, "int8"), target)
    counts = count_answer_tokens(entries, target.architecture.vocab_size)
    head = fitter.fit(_texts(entries, seconds), aux_layers, counts)
    card = {
        "donor": {"draft": reference_to(donor), "digest": weights_digest(donor), "model": model.name},
        "data": {"answer_tokens": 0},  # its order of tokens has counted these answers already
    }
    return replace(head, card=card)


def _texts(entries: Iterable[Entry], seconds: float) -> Iterator[Text]:
    deadline, positions = time.monotonic() + seconds, 0
    for example in map(read_example, entries):
        yield example.tokens[: len(example.features)].tolist(), example.features
        positions += len(example.features)
        if positions >= MOST_POSITIONS or time.monotonic() > deadline:
            return
