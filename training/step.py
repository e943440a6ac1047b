"""One optimisation step."""

from collections.abc import Callable

from torch import Tensor, nn

from draftwood.spec.errors import UserError
from draftwood.training.data.batches import Batch
from draftwood.training.objective import Objective
from draftwood.training.optimizer import MatrixOptimizer


def train_step(
    model: nn.Module,
    objective: Objective,
    optimizer: MatrixOptimizer,
    batch: Batch,
    depths: int,
    learning_rate: float,
    backward: Callable[[Tensor], object] = Tensor.backward,
) -> list[float]:
    """Returns the loss at each depth. If the gradient is not finite, raises `UserError` and changes no weight."""
    (group,) = optimizer.param_groups
    optimizer.zero_grad()
    losses = objective.losses(model, batch, depths)
    backward(sum((loss * objective.recipe.depth_weight**depth for depth, loss in enumerate(losses[1:], 1)), losses[0]))
    if not nn.utils.clip_grad_norm_(group["params"], 1.0).isfinite():
        raise UserError("training diverged; try a lower learning rate")
    group["lr"] = learning_rate
    optimizer.step()
    return [loss.item() for loss in losses]
