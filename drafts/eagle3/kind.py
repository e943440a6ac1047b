"""EAGLE-3 heads as a kind."""

import pickle
from collections.abc import Iterator
from pathlib import Path

import torch

from draftwood.drafts.eagle3.checkpoint import Eagle3Checkpoint, check_target, is_head, load_head
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.files.card import SHIPPED, read_card
from draftwood.drafts.kind import DraftKind, Serving
from draftwood.drafts.trainable import TrainableDraft
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.utils.cache import DiskCache


def load_for_serving(source: str, target: Checkpoint) -> Eagle3Checkpoint:
    """A shipped graft is stored as changes to another head. Adding them up takes up to a second, so it is cached."""
    if Path(source).parent != SHIPPED or "donor" not in read_card(Path(source)):
        return load_head(source, target)

    def sources() -> Iterator[bytes]:
        yield f"{source} {torch.__version__}".encode()
        files = (path for pattern in ("*/*.py", "weights/*/*.*") for path in sorted(SHIPPED.parent.glob(pattern)))
        yield from map(Path.read_bytes, files)

    return pickle.loads(DiskCache().get("head", sources, lambda: pickle.dumps(load_head(source, target))))


class Eagle3Kind(DraftKind[Eagle3Checkpoint]):
    checkpoint_type = Eagle3Checkpoint

    def recognises(self, folder: Path) -> bool:
        return is_head(folder)

    def read(self, source: str, target: Checkpoint) -> Eagle3Checkpoint:
        target.check_gives_states()
        check_target(head := load_for_serving(source, target), target)
        return head

    def build(self, draft: Eagle3Checkpoint, serving: Serving) -> Eagle3Model:
        return Eagle3Model(draft, serving.target, serving.max_len, serving.quantize, serving.predecessor)

    def trainable(self) -> type[TrainableDraft]:
        from draftwood.drafts.eagle3.training.head import Eagle3Head  # serving can do without

        return Eagle3Head
