"""The few output rows that a head scores: the most frequent tokens, and those of the texts in progress."""

from collections import OrderedDict
from collections.abc import Iterable

from torch import Tensor

from draftwood.spec.models.architecture import Architecture
from draftwood.verify_kernels.interface import Kernels, Norm

LEAST_FREQUENT, MOST_FREQUENT = 4096, 32768


def frequent_rows(target: Architecture) -> int:
    """A dearer target affords a dearer draft: a power of two, for up to a 32nd of the weights in its layers."""
    rows = round(target.weights_read(1)) // target.hidden_size
    return min(max(1 << rows.bit_length() >> 6, LEAST_FREQUENT), MOST_FREQUENT)


class Vocabulary:
    def __init__(
        self, weight: Tensor, order: list[int], frequent: int, norm: Norm, kernels: Kernels, quantize: str
    ) -> None:
        """`weight` has a row for each of the target's tokens, and `order` lists tokens from the most frequent."""
        self.weight = weight
        self.tokens = order[: frequent + frequent // 4]  # of each row
        self.frequent = frozenset(self.tokens[:frequent])
        self.recent = OrderedDict((self.tokens[row], row) for row in reversed(range(frequent, len(self.tokens))))
        self.linear = kernels.linear(weight[self.tokens], norm=norm, quantize=quantize, fp32_output=True)

    def include(self, tokens: Iterable[int]) -> dict[int, int]:
        """Give these tokens the rows of those that have gone unseen the longest. Returns the rows' new tokens."""
        replaced = {}
        for token in tokens:
            if token in self.recent:
                self.recent.move_to_end(token)
            elif self.recent and token not in self.frequent:
                row = self.recent[token] = self.recent.popitem(last=False)[1]
                self.tokens[row] = replaced[row] = token
        if replaced:
            self.linear.replace_rows(list(replaced), self.weight[list(replaced.values())])
        return replaced


class OwnVocabulary(Vocabulary):
    """A head that brings its own output rows scores them all."""

    def __init__(self, weight: Tensor, order: list[int], norm: Norm, kernels: Kernels, quantize: str) -> None:
        self.tokens, self.recent = order, OrderedDict()
        self.linear = kernels.linear(weight, norm=norm, quantize=quantize, fp32_output=True)
