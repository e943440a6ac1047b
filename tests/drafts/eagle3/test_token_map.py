from dataclasses import replace

import pytest
import torch

from draftwood.drafts.swap import install_draft
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.verify_kernels.backends import load_kernels
from tests.engines import make_engine
from tests.heads import random_head, random_token_map


@pytest.mark.parametrize(
    ("backend", "quantize", "error"), [("reference", "none", 0.005), ("triton", "none", 0.01), ("cpu", "int8", 0.03)]
)
def test_every_back_end_projects_the_rows_that_the_map_lacks(tiny_llama, monkeypatch, backend, quantize, error):
    monkeypatch.setattr("draftwood.drafts.eagle3.token_map.CHUNK_ROWS", 100)
    torch.manual_seed(0)
    target = Checkpoint.open(tiny_llama)
    kernels = load_kernels(backend, "auto" if backend == "triton" else "cpu", torch.float32, 1)
    mapped = random_token_map(target)
    embedding, output = mapped.tables(target, kernels, quantize)
    for table, source, projection, own in (
        (embedding, target.embedding(), mapped.embed_proj, mapped.rows),
        (output, target.output_weight(), mapped.output_proj, mapped.output_rows),
    ):
        expected = (source.float() @ projection.T).index_copy(0, mapped.tokens, own)
        assert ((table - expected).norm(dim=1) <= error * expected.norm(dim=1)).all()


def test_a_swap_keeps_the_tables_only_if_the_map_is_the_same(tiny_llama):
    engine = make_engine(tiny_llama)
    target = engine.model.checkpoint
    head, first = random_head(target), random_token_map(target)

    def tables_after_swap(token_map):
        install_draft(engine, replace(head, token_map=token_map), "a graft")
        return engine.drafter_set.drafters[-1].model.mapped_tables

    tables = tables_after_swap(first)
    assert tables_after_swap(replace(first, rows=first.rows.clone())) is tables
    for other in (replace(first, embed_proj=-first.embed_proj), replace(first, output_proj=None, output_rows=None)):
        tables_after_swap(first)
        torch.testing.assert_close(tables_after_swap(other), other.tables(target, engine.model.kernels, "int8"))
    assert tables_after_swap(None) is None
