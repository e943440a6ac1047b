"""Choosing, on the device, which of the batch's guesses get the step's rows."""

import torch
from torch import Tensor

from draftwood.spec.graphs.growth import Growth
from draftwood.spec.graphs.stage import Stage
from draftwood.verify_kernels.batch import MAX_TREE_ROWS
from draftwood.verify_kernels.triton.card import Card
from draftwood.verify_kernels.triton.tree import Nodes, lay_out

LEAST_WORTH = 1e-20  # above float32's subnormals, where a child could round up to its parent


def pick(card: Card, stage: Stage, growth: Growth | None, seats: int, rows: int) -> None:
    """Spend the budget on the nodes that are worth the most, and lay their trees out."""
    on = stage.device
    nodes, reach = Nodes(on.node_tokens[:seats], on.node_names[:seats], on.node_parents[:seats]), on.node_reach[:seats]
    if growth:
        nodes, reach = merge(nodes, reach, growth, on.drafted_seat[:seats], on.drafted_depth[:seats])
    reach, picked = reach.topk(MAX_TREE_ROWS)  # the root, and every parent before its children
    on.picked[:seats], on.node_reach[:seats] = picked, reach

    counting = torch.arange(seats * (MAX_TREE_ROWS - 1), device=reach.device)
    worth = (reach[:, 1:] - on.toll[:seats, None]) * (counting[: MAX_TREE_ROWS - 1] < on.room[:seats, None])
    worth, order = worth.flatten().sort(descending=True)
    bought = (counting < on.budget) & (worth > LEAST_WORTH)
    counts = torch.zeros_like(on.room[:seats]).index_add_(0, order // (MAX_TREE_ROWS - 1), bought.long())
    on.row_starts[1 : seats + 1].add_(counts.cumsum(0))
    nodes = Nodes(*(column.gather(1, picked) for column in nodes))
    lay_out(card, nodes, on.roots, on.tokens, on.owners, stage.batch(seats, rows))


def merge(nodes: Nodes, reach: Tensor, growth: Growth, seats: Tensor, depths: Tensor) -> tuple[Nodes, Tensor]:
    """The host's nodes, then the device's. Of two with the same path, the less likely is left with no reach."""
    found = growth.guesses.device
    grown = Nodes(*(column[seats].flatten(1) for column in (found.tokens, found.names, found.parents)))
    grown_reach = (found.reach[seats] * (growth.counting[: growth.depths] < depths[:, None])[:, :, None]).flatten(1)
    twins = nodes.names[:, :, None] == grown.names[:, None, :]
    host_wins = reach[:, :, None] >= grown_reach[:, None, :]
    merged = [reach * ~(twins & ~host_wins).any(2), grown_reach * ~(twins & host_wins).any(1)]
    return Nodes(*(torch.cat(pair, 1) for pair in zip(nodes, grown, strict=True))), torch.cat(merged, 1)
