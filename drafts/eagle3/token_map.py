"""The embedding and output rows of a grafted head, which are its donor's and would be too large to store whole."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.spec.models.checkpoint import Checkpoint

CHUNK_ROWS = 8192


@dataclass(frozen=True)
class TokenMap:
    """Frequent tokens have rows of their own. Any other's row is a projection of the target's."""

    tokens: Tensor  # [own rows], the target's ids
    rows: Tensor  # [own rows, hidden]
    embed_proj: Tensor  # [hidden, target hidden]
    output_proj: Tensor | None = None  # None where both models tie their tables
    output_rows: Tensor | None = None  # None where the donor's model does

    def tables(self, target: Checkpoint) -> tuple[Tensor, Tensor]:
        embedding = self._table(target.embedding(), self.embed_proj, self.rows)
        if self.output_proj is None:
            return embedding, embedding
        rows = self.rows if self.output_rows is None else self.output_rows
        return embedding, self._table(target.output_weight(), self.output_proj, rows)

    def _table(self, source: Tensor, projection: Tensor, own_rows: Tensor) -> Tensor:
        table = torch.cat([(rows.float() @ projection.T).bfloat16() for rows in source.split(CHUNK_ROWS)])
        return table.index_copy_(0, self.tokens, own_rows.bfloat16())

    def fits(self, hidden_size: int, target_hidden_size: int, vocab_size: int) -> bool:
        projections = [weight for weight in (self.embed_proj, self.output_proj) if weight is not None]
        return (
            all(rows is None or rows.shape == (len(self.tokens), hidden_size) for rows in (self.rows, self.output_rows))
            and all(weight.shape == (hidden_size, target_hidden_size) for weight in projections)
            and bool(((self.tokens >= 0) & (self.tokens < vocab_size)).all())
        )
