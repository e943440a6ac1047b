"""What a draft that runs a model implements, once, for every runner.

Two tree builders call it: `ModelDrafter` on the host, and `DeviceTreeBuilder` inside CUDA graphs. So its passes work on
tensors, and must neither read a tensor's value nor keep a tensor that they have made.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from draftwood.spec.models.model import Tokens
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, Batch
from draftwood.verify_kernels.interface import Kernels, KVCache


class DraftVocabulary:
    """The token that each of a draft's logits stands for."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens

    def follow(self, sequences: list[Sequence]) -> dict[int, int]:
        """A vocabulary may make room for the tokens that these have gained. Returns each changed logit's new token."""
        return {}

    def release(self, sequence: Sequence) -> None:
        return


class DraftModel(ABC):
    """Its keys lie in a cache of its own, under the sequences' page numbers.

    They are written from the target's kept rows whether or not it drafts. So prefix sharing, preemption and pauses in
    speculation need no care here.
    """

    name = "head"  # the source that its tokens are credited to
    kernels: Kernels
    vocabulary: DraftVocabulary
    cache: KVCache | None = None
    aux_layers: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    key_shift = 0  # 1 if the target's states at a position make the next position's key, together with that token
    feature_size = 1  # of what a node hands to its children
    max_depth = MAX_TREE_ROWS
    root_keys = 1  # how many keys its pass at a root writes, from the root's on
    guesses_chains = False  # whether `guess` also takes nodes together with their ancestors, so that it can skip some

    def page_bytes(self, kv_dtype: str) -> int:
        return 0

    def allocate(self, pages: int, kv_dtype: str = "auto") -> None:
        """Make `cache`, if it has keys."""
        return

    def inherit_cache(self, other: "DraftModel | None") -> bool:
        """In place of `allocate`, take over the cache of the draft that this one replaces, if it can."""
        return False

    @abstractmethod
    def follow(self, states: list[Tensor], rows: list[int] | None, tokens: Tokens, batch: Batch) -> Tensor:
        """Store a key for each row of the batch, from its token and from those rows of the target's states.

        Returns [batch rows, feature_size]. The last row of a sequence gives the features of its root.
        """

    @abstractmethod
    def guess(self, features: Tensor, tokens: Tokens, batch: Batch, depth: int) -> tuple[Tensor, Tensor]:
        """For nodes of one depth: their children's features, and float32 logits. It may overwrite `features`."""

    def no_features(self, rows: int) -> Tensor:
        """For a draft that keeps all it knows in its keys."""
        return torch.zeros(rows, self.feature_size, device=self.kernels.device)
