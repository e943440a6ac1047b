"""Walking down a verified tree."""

from torch import Tensor

from draftwood.spec.errors import RequestError
from draftwood.spec.outputs import TARGET, Output
from draftwood.spec.sampling.sampler import score
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.interface import Kernels


def walk(tree: Tree, logits: Tensor, output: Output, kernels: Kernels) -> list[Node]:
    """Draw at each node as plain decoding would, and go on while a verified child holds the token.

    The tree only decides how far the walk gets, never what is drawn, so the output is exact for any tree.
    `logits` is [nodes, vocabulary]. Returns the nodes drawn at, from the root.
    """
    sequence, path = tree.sequence, [tree.root]
    while True:
        row = path[-1].row
        try:
            token = sequence.sampler.choose(logits[row], kernels)
        except (RequestError, FloatingPointError) as error:
            output.finish, output.error = "error", str(error)
            return path
        if (alternatives := sequence.request.logprobs) is not None:
            output.logprobs += score(logits[row : row + 1], [token], alternatives, kernels)
        child = path[-1].children.get(token)
        child = child if child and child.row >= 0 else None
        emit(sequence, token, child, output)
        if output.finish or not child:
            return path
        path.append(child)


def emit(sequence: Sequence, token: int, node: Node | None, output: Output) -> None:
    """Add a sampled token to its sequence and its output. `node` is the verified one that holds it, if any does."""
    output.tokens.append(token)
    output.sources.append(node.source if node else TARGET)
    output.accepted_predictions += bool(node and node.predicted)
    output.finish = sequence.append(token)
