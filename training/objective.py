"""The training loss, and held-out acceptance."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from draftwood.training.data.batches import Batch
from draftwood.training.model import Depth
from draftwood.training.recipe import Recipe

RANDOM_CANDIDATES = 256  # without these, a rare token would only ever be seen when it is right
LABEL_FLOOR = 0.05  # a label this likely is a candidate, however rare its token
MEASURED_DEPTHS = 5


class Acceptance(NamedTuple):
    by_depth: list[float]  # how often the first guess is the target's, given that those before it were

    @classmethod
    def of(cls, counts: Tensor) -> "Acceptance":
        """From what `Objective.tally` counted."""
        return cls((counts[0] / counts[1].clamp(min=1e-6)).tolist())

    @property
    def chain_tokens(self) -> float:
        """The tokens that a step would gain with one chain of these depths, counting the target's own."""
        return 1 + float(torch.tensor(self.by_depth).cumprod(0).sum())

    def __str__(self) -> str:
        shares = " ".join(f"{share:.1%}" for share in self.by_depth)
        return f"acceptance by depth {shares}, or {self.chain_tokens:.2f} tokens a step with a chain"

    def summary(self) -> dict[str, object]:
        return {"by_depth": [round(share, 3) for share in self.by_depth], "chain_tokens": round(self.chain_tokens, 2)}


class Objective:
    """Cross-entropy with the target's soft labels, over a vocabulary like the one that serving uses."""

    def __init__(self, recipe: Recipe, label_temperature: float, vocabulary: Tensor, vocab_size: int) -> None:
        """`vocabulary` is every id that the head can propose, the most frequent first."""
        self.recipe, self.label_temperature, self.vocabulary = recipe, label_temperature, vocabulary
        self.known = vocabulary.new_zeros(vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)

    def losses(self, model: nn.Module, batch: Batch, depths: int) -> list[Tensor]:
        """The mean at each depth, with any error in the guessed states."""
        labels = (batch.label_logprobs / self.label_temperature).softmax(1)
        rare = self.vocabulary[torch.randint(len(self.vocabulary), (RANDOM_CANDIDATES,))]
        likely = batch.label_ids[batch.roots][labels[batch.roots] > LABEL_FLOOR]
        candidates, column_of = self._candidates(batch.tokens, likely, rare)
        columns, next_columns = column_of[batch.label_ids], column_of[batch.tokens.roll(-1)]
        labels = labels * (columns >= 0)
        losses: list[Tensor] = []
        log_path_prob = torch.zeros(len(batch.tokens) + 1, device=labels.device)  # of the chain that predicts each row

        def keep_chains(depth: Depth) -> Tensor:
            rows = depth.rows
            wanted = torch.cat([columns[rows], next_columns[rows, None]], 1).clamp(min=0)
            logprobs = depth.logits.log_softmax(1).gather(1, wanted)
            losses.append(
                -(labels[rows] * logprobs[:, :-1]).sum(1).mean() + self.recipe.state_weight * depth.state_error
            )
            # Unrolling is costly, so extend the chains that are most likely to have been accepted so far.
            log_path_prob[rows + 1] = path = log_path_prob[rows] + logprobs[:, -1].detach()
            scores = path / 2 - torch.empty_like(path).exponential_().log()
            return scores >= scores.quantile(1 - self.recipe.depth_share)

        model(batch, candidates, depths, keep_chains)
        return losses

    @torch.no_grad()
    def tally(self, model: nn.Module, batches: Iterable[Batch]) -> Tensor:
        """[2, depths]: the right guesses, and all guesses."""
        counts = torch.zeros(2, MEASURED_DEPTHS, device=self.known.device)
        for batch in batches:
            in_prompt = torch.ones_like(batch.tokens, dtype=torch.bool).index_fill(0, batch.roots, False)
            candidates, _ = self._candidates(batch.tokens[in_prompt])  # the answers' tokens would give them away

            def right(depth: Depth, batch: Batch = batch, candidates: Tensor = candidates) -> Tensor:
                return candidates[depth.logits.argmax(1)] == batch.label_ids[depth.rows, 0]

            # An answer from a file may leave the target's greedy path, and then says nothing about what follows.
            greedy = batch.tokens.roll(-1) == batch.label_ids[:, 0]
            depths = model(batch, candidates, MEASURED_DEPTHS, lambda d, greedy=greedy: right(d) & greedy[d.rows])
            for index, depth in enumerate(depths):
                counts[0, index] += right(depth).sum()
                counts[1, index] += len(depth.rows)
        return counts

    def _candidates(self, *extras: Tensor) -> tuple[Tensor, Tensor]:
        """The frequent tokens and some others; and each target id's place among them, or -1."""
        ids = torch.cat([self.vocabulary[: self.recipe.vocabulary], *extras]).unique()
        ids = ids[self.known[ids]]
        column_of = torch.full_like(self.known, -1, dtype=torch.long)
        column_of[ids] = torch.arange(len(ids), device=ids.device)
        return ids, column_of
