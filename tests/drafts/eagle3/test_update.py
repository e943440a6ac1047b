from dataclasses import replace

import pytest
import torch

from draftwood.drafts.eagle3.checkpoint import load_head
from draftwood.drafts.eagle3.update import pack, unpack
from draftwood.spec.errors import UserError


@pytest.fixture(scope="module")
def heads():
    """A parent, and the same with a thin change whose columns differ a thousandfold, and with some tokens moved up."""
    parent, rng = load_head("tests/stored/draft"), torch.Generator().manual_seed(0)
    weights = dict(parent.weights, norm=parent.weights["norm"] * 1.5)
    for name in ("fc", "q_proj", "down_proj"):
        rows, columns = weights[name].shape
        change = torch.randn(rows, 6, generator=rng) @ torch.randn(6, columns, generator=rng)
        weights[name] = weights[name] + change * torch.logspace(-3, 0, columns)
    return parent, replace(parent, weights=weights, vocabulary=parent.vocabulary.roll(7))


def worst_error(head, parent, most_bytes):
    packed = pack(head, parent, most_bytes)
    assert len(packed) <= most_bytes
    read = unpack(packed, parent)
    assert torch.equal(read.vocabulary, head.vocabulary)
    assert all(torch.equal(read.weights[name], head.weights[name]) for name in ("norm", "up_proj"))
    errors = ((read.weights[n] - head.weights[n], head.weights[n] - parent.weights[n]) for n in ("fc", "q_proj"))
    return max(float((error.norm(dim=0) / change.norm(dim=0)).max()) for error, change in errors)


def test_an_update_fits_its_size_and_is_as_exact_in_every_column_as_that_allows(heads):
    parent, head = heads
    roomy = len(pack(head, parent, 1e6))
    assert worst_error(head, parent, roomy) < 0.03 < worst_error(head, parent, roomy - 250) < 0.4


def test_too_little_room_is_refused(heads):
    with pytest.raises(UserError, match="raise update_mb"):
        pack(*reversed(heads), 100)


def test_a_changed_byte_is_found(heads):
    parent, head = heads
    packed = pack(head, parent, 1e6)
    packed[len(packed) // 2] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        unpack(packed, parent)
