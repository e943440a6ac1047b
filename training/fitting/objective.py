"""The training loss."""

import torch
from torch import Tensor, nn

from draftwood.drafts.trainable import Depth, TrainingBatch
from draftwood.training.recipe import Recipe

LABEL_FLOOR = 0.05  # a label this likely is a candidate, however rare its token


class Objective:
    """Cross-entropy with the target's soft labels, over a vocabulary like the one that serving uses."""

    def __init__(
        self, recipe: Recipe, label_temperature: float, vocabulary: Tensor, scored: int, vocab_size: int
    ) -> None:
        """`vocabulary` is every id that the head can propose, the most frequent first. Serving scores `scored`."""
        self.recipe, self.label_temperature = recipe, label_temperature
        self.known = vocabulary.new_zeros(vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
        self.chances = torch.zeros(vocab_size, device=vocabulary.device)  # of each token, to be in a step's softmax
        self.chances[vocabulary[: recipe.vocabulary]] = 1
        rare = vocabulary[recipe.vocabulary : scored]
        zipf = 1 / (recipe.vocabulary + torch.arange(len(rare), device=rare.device))
        self.chances[rare] = (recipe.sampled_tokens * zipf / zipf.sum()).clamp(max=1)

    def losses(self, model: nn.Module, batch: TrainingBatch, depths: int) -> list[Tensor]:
        """The mean at each depth, with any error in the guessed states."""
        labels = (batch.label_logprobs / self.label_temperature).softmax(1)
        likely = batch.label_ids[batch.roots][labels[batch.roots] > LABEL_FLOOR]
        chances = self.chances.index_fill(0, torch.cat([batch.tokens, likely]), 1) * self.known
        candidates = (torch.rand_like(chances) < chances).nonzero()[:, 0]
        # A sampled token stands for those that were not. Otherwise rare tokens would be seen mostly when they are
        # right, and would crowd out better guesses while serving.
        offsets = -chances[candidates].log()
        column_of = torch.full_like(self.known, -1, dtype=torch.long)  # each target id's place among them
        column_of[candidates] = torch.arange(len(candidates), device=candidates.device)
        columns, next_columns = column_of[batch.label_ids], column_of[batch.tokens.roll(-1)]
        labels = labels * (chances[batch.label_ids] == 1)
        losses: list[Tensor] = []
        log_path_prob = torch.zeros(len(batch.tokens) + 1, device=labels.device)  # of the chain that predicts each row

        def keep_chains(depth: Depth) -> Tensor:
            rows = depth.rows
            wanted = torch.cat([columns[rows], next_columns[rows, None]], 1).clamp(min=0)
            logprobs = (depth.logits + offsets).log_softmax(1).gather(1, wanted)
            losses.append(
                -(labels[rows] * logprobs[:, :-1]).sum(1).mean() + self.recipe.state_weight * depth.state_error
            )
            # Unrolling is costly, so extend the chains that are most likely to have been accepted so far.
            log_path_prob[rows + 1] = path = log_path_prob[rows] + logprobs[:, -1].detach()
            scores = path / 2 - torch.empty_like(path).exponential_().log()
            return scores >= scores.quantile(1 - self.recipe.depth_share)

        model(batch, candidates, depths, keep_chains)
        return losses
