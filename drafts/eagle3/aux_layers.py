"""Finding which layers a published head reads, where its files allow two numberings."""

import copy
import logging
from typing import TYPE_CHECKING

import torch

from draftwood.spec.models.model import Model
from draftwood.spec.parallel.leader import LeaderModel
from draftwood.spec.parallel.pipeline import PipelineModel
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.verify_kernels.batch import Batch, Rows

if TYPE_CHECKING:
    from draftwood.drafts.eagle3.model import Eagle3Model

progress = logging.getLogger("draftwood.progress")

TRIAL_TEXT = """To find the median of a list of numbers, first sort the list from the smallest to the largest. If it \
has an odd number of items, the median is the one in the middle. Otherwise it is the mean of the two middle items.

```python
def median(numbers):
    ordered = sorted(numbers)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
```

For example, the median of 3, 9, 4 and 6 is (4 + 6) / 2 = 5. Unlike the mean, it is hardly affected by a few very \
large values, which is why it is often used to describe incomes and house prices."""
TRIAL_TOKENS = 192


@torch.inference_mode()
def better_layers(head: "Eagle3Model", target: Model, choices: list[tuple[int, ...]], max_len: int) -> tuple[int, ...]:
    """The choice with which the head's next guess is more like the target's, on a short text."""
    tokens = target.checkpoint.tokenizer.encode(TRIAL_TEXT)[: min(TRIAL_TOKENS, max_len)]
    if isinstance(target, LeaderModel | PipelineModel) and hasattr(
        target, "caches"
    ):  # the others have only the live cache
        progress.info("the draft is taken to read layers %s; a restart would also try %s", *map(list, choices))
        return choices[0]
    pages, device, rows = range(pages_for(len(tokens))), target.kernels.device, list(range(len(tokens) - 1))
    target = copy.copy(target)  # the same weights with a cache of its own, since the engine may be serving
    target.allocate(len(pages))
    head.allocate(len(pages))
    batch, following = (Batch.of([Rows.chain(pages, start, len(tokens) - start)], device) for start in (0, 1))
    hidden, states = target(tokens, batch, {layer for layers in choices for layer in layers})
    wanted = target.lm_head(hidden)[1:].softmax(1)[:, head.vocabulary.tokens]

    def acceptance(layers: tuple[int, ...]) -> float:
        logits = head.guess(head.features([states[layer] for layer in layers], rows), tokens[1:], following, 0)[1]
        return float(torch.minimum(logits.softmax(1), wanted).sum(1).mean())

    (best, layers), (worse, others) = sorted(((acceptance(c), c) for c in choices), key=lambda tried: -tried[0])
    progress.info(
        "the draft reads layers %s: it accepts %.2f with those, and %.2f with %s", [*layers], best, worse, [*others]
    )
    return layers
