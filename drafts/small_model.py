"""An ordinary small model with the target's tokenizer, as a draft."""

from pathlib import Path

from torch import Tensor

from draftwood.drafts.kind import DraftKind, Serving
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import Model, Tokens
from draftwood.spec.speculation.draft_model import DraftModel, DraftVocabulary
from draftwood.verify_kernels.batch import Batch, upload


class SmallModel(DraftModel):
    name, guesses_chains = "model", True

    def __init__(self, model: Model, target_vocab_size: int) -> None:
        self.model, self.kernels, shape = model, model.kernels, model.architecture
        self.vocab_size = min(target_vocab_size, shape.vocab_size)  # either may be padded
        self.vocabulary = DraftVocabulary(list(range(self.vocab_size)))
        self.max_depth = min(shape.shortest_window, self.max_depth)

    def page_bytes(self, kv_dtype: str) -> int:
        return self.model.page_bytes(kv_dtype)

    def allocate(self, pages: int, kv_dtype: str = "auto") -> None:
        self.model.allocate(pages, kv_dtype)
        self.cache = self.model.cache

    def hidden(self, tokens: Tokens, batch: Batch) -> Tensor:
        return self.model(upload(tokens, self.kernels.device).clamp(max=self.vocab_size - 1), batch)[0]

    def follow(self, states: list[Tensor], rows: list[int] | None, tokens: Tokens, batch: Batch) -> Tensor:
        return self.no_features(len(self.hidden(tokens, batch)))

    def guess(self, features: Tensor, tokens: Tokens, batch: Batch, depth: int) -> tuple[Tensor, Tensor]:
        return features, self.model.lm_head(self.hidden(tokens, batch))[:, : self.vocab_size].contiguous()


class SmallModelKind(DraftKind[Checkpoint]):
    checkpoint_type = Checkpoint

    def recognises(self, folder: Path) -> bool:
        """Any folder that no other kind has taken. `read` says what is wrong with one that holds no model."""
        return True

    def read(self, source: str, target: Checkpoint) -> Checkpoint:
        small = Checkpoint.open(source)
        shape = small.architecture
        if shape.is_recurrent or shape.model_class or len(shape.kv_layers) > 1:
            raise UserError(f"{small.name} cannot be a draft: its family runs only as a target")
        fewer, more = sorted((checkpoint.tokenizer.hf.get_vocab() for checkpoint in (small, target)), key=len)
        if not fewer.items() <= more.items():
            raise UserError(f"{small.name} has another tokenizer than {target.name}, so it cannot draft for it")
        return small

    def build(self, draft: Checkpoint, serving: Serving) -> SmallModel:
        target = serving.target
        return SmallModel(
            Model(draft, target.kernels, serving.max_len, serving.quantize), target.architecture.vocab_size
        )
