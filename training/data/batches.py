"""Examples laid end to end for one training step."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F

from draftwood.drafts.trainable import TrainingBatch
from draftwood.training.data.shards import Entry, Example


def collate(
    examples: Iterable[Example], device: torch.device, stretch_to: int = 0, prompt_labels: int = 0
) -> TrainingBatch:
    """With `stretch_to`, half of the prompts skip some positions, so that short ones teach long distances.

    Up to `prompt_labels` of each prompt's last tokens count as part of its answer.
    """
    parts = []
    for example in examples:
        rows, labels = len(example.features), example.labels(prompt_labels)
        at, prompt_rows = torch.arange(rows), rows - len(labels[0])
        positions = at.clone()
        if stretch_to > rows and torch.rand(()) < 0.5:
            positions[torch.randint(prompt_rows + 1, ()) :] += torch.randint(stretch_to - rows, ())
        ids, logprobs = (F.pad(t, (0, 0, prompt_rows, 0)) for t in labels)
        tokens = example.tokens[1:-1].long()
        parts.append((example.features, tokens, positions, at.flip(0), ids.long(), logprobs, at >= prompt_rows))
    features, tokens, positions, left, ids, logprobs, answered = (
        torch.cat(column).to(device) for column in zip(*parts, strict=True)
    )
    roots, lengths = answered.nonzero()[:, 0], [len(part[0]) for part in parts]
    return TrainingBatch(features.float(), tokens, positions, left, ids, logprobs.float(), roots, lengths)


def grouped(entries: Iterable[Entry], answer_tokens: float, max_rows: float = math.inf) -> Iterator[list[Entry]]:
    """Groups of about that many answer tokens. One ends early once it has `max_rows` with its prompts."""
    group, tokens, rows = [], 0, 0
    for entry in entries:
        group.append(entry)
        tokens, rows = tokens + entry.answer_tokens, rows + entry.rows
        if tokens + entry.answer_tokens / 2 >= answer_tokens or rows >= max_rows:
            yield group
            group, tokens, rows = [], 0, 0
    if group:
        yield group


def shuffled_forever(entries: list[Entry], seed: int) -> Iterator[Entry]:
    for epoch in itertools.count():
        yield from random.Random(f"{seed} {epoch}").sample(entries, len(entries))
