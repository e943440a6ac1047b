"""Examples laid end to end for one training step."""

import itertools
import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.training.data.shards import Entry, Example


class Batch(NamedTuple):
    """Row `t` of an example joins the feature of its token `t` to token `t + 1`, and predicts token `t + 2`."""

    features: Tensor  # [rows, aux layers * hidden]
    tokens: Tensor  # [rows], token t + 1
    positions: Tensor  # [rows]
    left: Tensor  # [rows], how many rows of the same example follow
    label_ids: Tensor  # [rows, label tokens], for token t + 2; zeros under the prompt
    label_logprobs: Tensor
    roots: Tensor  # the rows where a draft would start, which are those whose token is the answer's
    lengths: list[int]  # each example's rows

    @classmethod
    def of(cls, examples: list[Example], device: torch.device, stretch_to: int = 0) -> "Batch":
        """With `stretch_to`, half of the prompts skip some positions, so that short ones teach long distances."""
        parts = []
        for example in examples:
            rows, answer_rows = len(example.features), len(example.label_ids) - 1
            at, prompt_rows = torch.arange(rows), rows - answer_rows
            positions = at.clone()
            if stretch_to > rows and torch.rand(()) < 0.5:
                positions[torch.randint(prompt_rows + 1, ()) :] += torch.randint(stretch_to - rows, ())
            ids, logprobs = (F.pad(t[1:], (0, 0, prompt_rows, 0)) for t in (example.label_ids, example.label_logprobs))
            tokens = example.tokens[1:-1].long()
            parts.append((example.features, tokens, positions, at.flip(0), ids.long(), logprobs, at >= prompt_rows))
        features, tokens, positions, left, ids, logprobs, answered = (
            torch.cat(column).to(device) for column in zip(*parts, strict=True)
        )
        roots, lengths = answered.nonzero()[:, 0], [len(example.features) for example in examples]
        return cls(features.float(), tokens, positions, left, ids, logprobs.float(), roots, lengths)


def grouped(entries: Iterable[Entry], batch_tokens: int) -> Iterator[list[Entry]]:
    group: list[Entry] = []
    for entry in entries:
        group.append(entry)
        if sum(entry.answer_tokens for entry in group) + entry.answer_tokens / 2 >= batch_tokens:
            yield group
            group = []
    if group:
        yield group


def shuffled_forever(entries: list[Entry], seed: int) -> Iterator[Entry]:
    for epoch in itertools.count():
        yield from random.Random(f"{seed} {epoch}").sample(entries, len(entries))
