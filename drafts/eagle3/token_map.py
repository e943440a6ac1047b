"""The embedding and output rows of a grafted head, which are its donor's and would be too large to store whole."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.utils.cache import DiskCache
from draftwood.verify_kernels.identity import identity
from draftwood.verify_kernels.interface import Kernels, Pick
from draftwood.verify_kernels.reference import ReferenceKernels

CHUNK_ROWS = 1024

Tables = tuple[Tensor, Tensor]  # the embedding and the output rows, on the host


def projected_rows(source: Tensor, projection: Tensor, kernels: Kernels, quantize: str) -> Tensor:
    """On a CPU this takes seconds of every start, so it is cached."""
    whole = torch.empty(len(source), len(projection), dtype=torch.bfloat16)

    def make() -> None:
        project = kernels.linear(projection, quantize=quantize)
        for rows, projected in zip(source.split(CHUNK_ROWS), whole.split(CHUNK_ROWS), strict=True):
            projected.copy_(project(kernels.gather(Pick(rows.to(kernels.device), None))))

    if kernels.device.type == "cpu" and quantize != "none":  # training asks for exact rows, of many projections
        sources = partial(identity, [source, projection, kernels.name, quantize])
        DiskCache().fill("graft", sources, [whole.view(torch.uint8).numpy()], make)
    else:
        make()
    return whole


@dataclass(frozen=True)
class TokenMap:
    """Frequent tokens have rows of their own. Any other's row is a projection of the target's."""

    tokens: Tensor  # [own rows], the target's ids
    rows: Tensor  # [own rows, hidden]
    embed_proj: Tensor  # [hidden, target hidden]
    output_proj: Tensor | None = None  # None where both models tie their tables
    output_rows: Tensor | None = None  # None where the donor's model does

    def tables(self, target: Checkpoint, kernels: Kernels | None = None, quantize: str = "none") -> Tables:
        """They are made on `kernels`, or else in float32."""
        kernels = kernels or ReferenceKernels()

        def table(source: Tensor, projection: Tensor, own_rows: Tensor) -> Tensor:
            whole = projected_rows(source, projection, kernels, quantize)
            return whole.index_copy_(0, self.tokens, own_rows.bfloat16())

        embedding = table(target.embedding(), self.embed_proj, self.rows)
        if self.output_proj is None:
            return embedding, embedding
        rows = self.rows if self.output_rows is None else self.output_rows
        return embedding, table(target.output_weight(), self.output_proj, rows)

    def equals(self, other: "TokenMap | None") -> bool:
        return other is not None and all(
            ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs)
            for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
        )

    def fits(self, hidden_size: int, target_hidden_size: int, vocab_size: int) -> bool:
        projections = [weight for weight in (self.embed_proj, self.output_proj) if weight is not None]
        return (
            all(rows is None or rows.shape == (len(self.tokens), hidden_size) for rows in (self.rows, self.output_rows))
            and all(weight.shape == (hidden_size, target_hidden_size) for weight in projections)
            and (self.output_rows is None or self.output_proj is not None)
            and bool(((self.tokens >= 0) & (self.tokens < vocab_size)).all())
        )
