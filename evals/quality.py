"""How far a quantised model's predictions lie from the unquantised model's, on the same text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftwood.evals.bootstrap import estimate, interval, ratio
from draftwood.evals.display import print_table
from draftwood.evals.results import Record
from draftwood.spec.errors import UserError
from draftwood.spec.models.model import Model
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.verify_kernels.batch import Batch, Rows

CHUNK_ROWS = 128  # bounds the memory of logits


class Divergence(NamedTuple):
    """Sums over positions, in nats where they have a unit."""

    positions: float
    kl: float
    same_top: float
    reference_loss: float
    loss: float

    @classmethod
    def total(cls, parts: Iterable["Divergence"]) -> "Divergence":
        return cls(*map(sum, zip(*parts, strict=True)))


def compare_logits(reference: Tensor, logits: Tensor, following: Sequence[int]) -> Divergence:
    """Logits are [positions, vocabulary], and `following` is the token that came next at each position."""
    p, q = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    picked = torch.arange(len(p)), torch.tensor(following)
    return Divergence(
        positions=len(p),
        kl=float(torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum()),
        same_top=int((p.argmax(-1) == q.argmax(-1)).sum()),
        reference_loss=-float(p[picked].sum()),
        loss=-float(q[picked].sum()),
    )


@torch.inference_mode()
def answer_logits(model: Model, prompt: list[int], answer: list[int]) -> Iterator[Tensor]:
    """The logits that each token of the answer was drawn from, in chunks. Overwrites the model's first pages."""
    tokens = prompt + answer[:-1]
    for start in range(0, len(tokens), CHUNK_ROWS):
        chunk = tokens[start : start + CHUNK_ROWS]
        batch = Batch.of([Rows.chain(range(pages_for(len(tokens))), start, len(chunk))], model.kernels.device)
        hidden = model(chunk, batch)[0][max(len(prompt) - 1 - start, 0) :]
        if len(hidden):
            yield model.lm_head(hidden)


def compare_models(reference: Model, model: Model, prompt: list[int], answer: list[int]) -> Divergence:
    parts, following = [], iter(answer)
    for expected, logits in zip(*(answer_logits(m, prompt, answer) for m in (reference, model)), strict=True):
        parts.append(compare_logits(expected, logits, [next(following) for _ in logits]))
    return Divergence.total(parts)


def summarize(answers: Sequence[Divergence]) -> Record:
    total = Divergence.total(answers)
    if not all(map(math.isfinite, total)):
        raise UserError("the model gave logits that are not finite")
    losses = [(answer.loss - answer.reference_loss, answer.positions) for answer in answers]
    return {
        "answers": len(answers),
        "positions": total.positions,
        "kl": ratio([(answer.kl, answer.positions) for answer in answers]),
        "agreement": ratio([(answer.same_top, answer.positions) for answer in answers]),
        "perplexity_ratio": estimate(losses, lambda extra, positions: math.e ** (extra / positions)),
        "perplexity": math.exp(total.loss / total.positions),
        "reference_perplexity": math.exp(total.reference_loss / total.positions),
    }


def failures(result: Record, max_kl: float, min_agreement: float | None, max_ratio: float | None) -> list[str]:
    kl, agreement, perplexity_ratio = (result[name]["value"] for name in ("kl", "agreement", "perplexity_ratio"))
    checks = {
        f"KL is above {max_kl}": kl > max_kl,
        f"agreement is below {min_agreement}": agreement < (min_agreement or 0),
        f"the perplexity ratio is above {max_ratio}": perplexity_ratio > (max_ratio or math.inf),
    }
    return [message for message, failed in checks.items() if failed]


def print_result(result: Record) -> None:
    rows = [
        ("KL, nats a token", interval(result["kl"], ".4f")),
        ("same top token", interval(result["agreement"], ".1%")),
        ("perplexity", f"{result['perplexity']:.3f}"),
        ("unquantised perplexity", f"{result['reference_perplexity']:.3f}"),
        ("their ratio", interval(result["perplexity_ratio"], ".4f")),
    ]
    print_table([f"{result['positions']} positions in {result['answers']} answers", "value (95%)"], rows)
    print(f"Failed: {'; '.join(result['failed'])}." if result["failed"] else "Passed.")
