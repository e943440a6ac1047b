"""The few output rows that a head scores: the most frequent tokens, and those of the texts in progress."""

from collections import OrderedDict
from collections.abc import Iterable

from draftwood.spec.models.architecture import Architecture
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.draft_model import DraftVocabulary
from draftwood.verify_kernels.batch import upload
from draftwood.verify_kernels.codes import Table, widened
from draftwood.verify_kernels.interface import Kernels, Linear, Norm

LEAST_FREQUENT, NEARLY_ALL, MOST_FREQUENT = 4096, 8192, 32768


def frequent_rows(target: Architecture) -> int:
    """A dearer target affords a dearer draft: a power of two, for up to a 32nd of the weights in its layers.

    Past `NEARLY_ALL` rows a head guesses hardly any better, so there it gets half as many.
    """
    rows = 1 << (round(target.weights_read(1)) // target.hidden_size).bit_length() >> 6
    return min(max(rows // 2, min(rows, NEARLY_ALL), LEAST_FREQUENT), MOST_FREQUENT)


class Vocabulary(DraftVocabulary):
    def __init__(
        self, weight: Table, order: list[int], frequent: int, norm: Norm | None, kernels: Kernels, quantize: str
    ) -> None:
        """`weight` has a row for each of the target's tokens, and `order` lists tokens from the most frequent."""
        self.kernels, self.quantize = kernels, quantize
        super().__init__(order[: frequent + frequent // 4])
        self.frequent = frozenset(self.tokens[:frequent])
        self.recent = OrderedDict((self.tokens[row], row) for row in reversed(range(frequent, len(self.tokens))))
        self.followed: dict[Sequence, int] = {}  # how many of its tokens have been included
        self.tables: list[tuple[Table, Linear]] = []
        self.linear = self.add_table(weight, norm)

    def add_table(self, weight: Table, norm: Norm | None = None) -> Linear:
        """A layer with an output for each of `tokens`."""
        linear = self.kernels.linear(weight[self.tokens], norm=norm, quantize=self.quantize, fp32_output=True)
        self.tables.append((weight, linear))
        return linear

    def follow(self, sequences: list[Sequence]) -> dict[int, int]:
        replaced = self.include(token for s in sequences for token in s.tokens[self.followed.get(s, 0) :])
        self.followed |= {sequence: len(sequence.tokens) for sequence in sequences}
        return replaced

    def release(self, sequence: Sequence) -> None:
        self.followed.pop(sequence, None)

    def include(self, tokens: Iterable[int]) -> dict[int, int]:
        """Give these tokens the rows of those that have gone unseen the longest. Returns the rows' new tokens."""
        replaced = {}
        for token in tokens:
            if token in self.recent:
                self.recent.move_to_end(token)
            elif self.recent and token not in self.frequent:
                row = self.recent[token] = self.recent.popitem(last=False)[1]
                self.tokens[row] = replaced[row] = token
        for weight, linear in self.tables if replaced else ():  # indexing a device's tensor by a list would wait for it
            linear.replace_rows(list(replaced), widened(weight[upload(list(replaced.values()), weight.device)]))
        return replaced


class OwnVocabulary(Vocabulary):
    """A head that brings its own output rows scores them all. Its tables have a row for each token of `order`."""

    def __init__(self, weight: Table, order: list[int], norm: Norm | None, kernels: Kernels, quantize: str) -> None:
        super().__init__(weight, order, len(order), norm, kernels, quantize)

    def add_table(self, weight: Table, norm: Norm | None = None) -> Linear:
        return self.kernels.linear(weight, norm=norm, quantize=self.quantize, fp32_output=True)
