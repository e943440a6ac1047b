import torch

from draftwood.drafts.trainable import Depth
from draftwood.training.data.batches import collate
from draftwood.training.data.shards import Example
from draftwood.training.fitting.objective import Objective
from draftwood.training.recipe import Recipe


def test_a_sampled_softmax_gives_the_loss_of_the_one_that_serving_scores():
    torch.manual_seed(0)
    logits, order, labels = torch.randn(5000), torch.randperm(5000), torch.randint(5000, (9, 1))
    example = Example(torch.randint(5000, (12,)), torch.zeros(10, 1), labels, torch.zeros(9, 1))
    batch = collate([example], torch.device("cpu"))

    def model(batch, candidates, depths, keep_chains):
        keep_chains(Depth(batch.roots, logits[candidates].expand(len(batch.roots), -1)))

    objective = Objective(Recipe(vocabulary=100, sampled_tokens=400), 1.0, order, 4000, 5000)
    sampled = torch.stack([objective.losses(model, batch, 1)[0] for _ in range(50)]).mean()
    assert abs(sampled - (logits[order[:4000]].logsumexp(0) - logits[labels[1:]].mean())) < 0.05
