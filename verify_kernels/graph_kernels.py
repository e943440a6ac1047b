"""What a back end provides if whole steps can stay on its device, and be replayed from graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from draftwood.verify_kernels.batch import Batch

HASH_FACTOR = 0x2545F4914F6CDD1D  # a node's name is (its parent's + its token + 1) times this, and a root's is 0


class Nodes(NamedTuple):
    """Each is [sequences, MAX_TREE_ROWS]: the root, then the other nodes, each after its parent."""

    tokens: Tensor
    names: Tensor  # any number that tells the node from the others of its tree
    parents: Tensor  # the parent's name


class Walked(NamedTuple):
    kept: Tensor  # [rows], set to 1 along each path
    ends: Tensor  # [sequences], each path's last row
    sources: Tensor  # [sequences, MAX_TREE_ROWS], as `move_paths` takes them
    targets: Tensor


class Beam(NamedTuple):
    """Trees that grow a depth at a time, by the likeliest few nodes of each."""

    roots: Tensor  # [sequences], their positions
    root_tokens: Tensor  # [sequences]
    capacity: Tensor  # [sequences], the keys that each one's pages can hold
    draws: Tensor  # [sequences, words], from `encode_draws`
    calibration: Tensor  # [sequences, 2, knots]: chances by the root of a confidence, under the root and below it
    token_of: Tensor  # [logits]
    branches: Tensor  # [sequences, width], of the parents of the nodes to expand next
    parent_rows: Tensor  # [sequences * width], where those parents were in the last pass
    tokens: Tensor  # [sequences, depths, kept], as are the rest. The likeliest come first
    names: Tensor
    parents: Tensor  # their names
    path_prob: Tensor
    confidence: Tensor


class GraphKernels(NamedTuple):
    """None of them reads a tensor's value on the host. `triton/` says what each does."""

    lay_out: Callable[[Nodes, Tensor, Tensor, Tensor, Batch], None]
    draw_rows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    top_logprobs: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    open_level: Callable[[Beam, int, Tensor, Batch, int], None]
    close_level: Callable[[Beam, int, Tensor, Tensor, Batch], None]
    walk: Callable[[Tensor, Tensor, Tensor, Batch, Walked], None]
    move_paths: Callable[[Any, Tensor, Tensor], None]  # in a `KVCache` of the same back end
    capture: Callable[..., Callable[[], None]]
