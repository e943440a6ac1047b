"""What some requests add between the logits and the draw, beside penalties: masks, `min_tokens`, logprobs.

`Sampler.adjusted` defines the results for one position. Here all the nodes of a step are adjusted at once, each as if
its path had been drawn. The host prepares this while the forward pass runs, so it needs no graph.
"""

import torch
from torch import Tensor

from draftwood.spec.errors import RequestError
from draftwood.spec.outputs import Logprobs
from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers
from draftwood.spec.runners.cuda_graph.packed_buffer import download
from draftwood.spec.sampling.bad_words import BadWords
from draftwood.spec.sampling.grammar import Grammar
from draftwood.spec.sampling.sampler import Sampler
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.triton.device import upload


def is_plain(sampler: Sampler) -> bool:
    return not (sampler.adjusts or is_short(sampler)) and sampler.request.logprobs is None


def is_short(sampler: Sampler) -> bool:
    return sampler.drawn < sampler.request.min_tokens


def spread(tables: list[dict[int, float]], vocab: int, device: torch.device) -> Tensor:
    """[tables, vocabulary], from the entries that are not 0."""
    places = [row * vocab + token for row, table in enumerate(tables) for token in table]
    values = [value for table in tables for value in table.values()]
    dense = torch.zeros(len(tables) * vocab, device=device)
    return dense.index_copy_(0, upload(places, device), upload(values, device, torch.float32)).view(-1, vocab)


def forbid_ending(logits: Tensor, samplers: list[Sampler], inputs: InputBuffers) -> None:
    on, device = inputs.device, logits.device
    rows = on.draw_rows[: len(logits)]
    ends = spread([dict.fromkeys(sampler.end_tokens, 1) for sampler in samplers], logits.shape[1], device) > 0
    least = upload([len(s.request.prompt) + min(s.request.min_tokens, inputs.most_keys) for s in samplers], device)
    banned = ends[on.owners[rows]] & (on.positions[rows] + 1 < least[on.owners[rows]])[:, None]
    can_go_on = (logits.isfinite() & ~banned).any(1, keepdim=True)  # a finished grammar allows nothing but the end
    logits.masked_fill_(banned & can_go_on, -torch.inf)


def constrain(logits: Tensor, first: int, tree: Tree, grammar: Grammar) -> dict[int, str]:
    """Mask the rows of a tree, which start at `first`. Returns why the grammar failed at some nodes, by their rows."""
    vocab = logits.shape[1]
    allowed, failures = torch.zeros(len(tree.nodes), vocab, dtype=torch.bool), {}
    states: dict[Node | None, Grammar] = {tree.root: grammar}
    for node in tree.nodes:
        try:
            if node.parent:
                reachable = allowed[node.parent.row, node.token] and node.token not in tree.sequence.end_tokens
                if not reachable:
                    continue
                states[node] = states[node.parent].copy()
                states[node].advance(node.token)
            allowed[node.row] = states[node].allowed()[:vocab]
        except RequestError as error:
            failures[node.row] = str(error)
    logits[first : first + len(allowed)].masked_fill_(upload(~allowed, logits.device, torch.bool), -torch.inf)
    return failures


def ban(logits: Tensor, first: int, tree: Tree, bad_words: BadWords) -> None:
    """Mask the rows of a tree, which start at `first`."""
    paths: dict[Node, tuple[int, ...]] = {}
    for node in tree.nodes:
        paths[node] = (*paths[node.parent], node.token) if node.parent else ()
    vocab = logits.shape[1]
    places = [(first + node.row) * vocab + token for node, path in paths.items() for token in bad_words.banned(path)]
    logits.view(-1).index_fill_(0, upload(places, logits.device), -torch.inf)


class Scores:
    """Logprobs of every row, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        totals = logits.logsumexp(1, keepdim=True)
        values, best = logits.topk(min(alternatives, logits.shape[1]))
        self.own = download(logits.gather(1, tokens.clamp(min=0)[:, None]) - totals)
        self.best, self.values = download(best), download(values - totals)

    def at(self, index: int, alternatives: int) -> Logprobs:
        top = zip(self.best[index].tolist(), self.values[index].tolist(), strict=True)
        return Logprobs(float(self.own[index]), sorted(top, key=lambda pair: (-pair[1], pair[0]))[:alternatives])
