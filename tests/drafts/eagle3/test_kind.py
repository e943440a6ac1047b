import torch

from draftwood.drafts.eagle3 import kind
from draftwood.drafts.eagle3.checkpoint import load_head, save_head
from draftwood.drafts.files.card import SHIPPED
from draftwood.spec.models.checkpoint import Checkpoint
from tests.heads import random_head


def test_a_shipped_graft_is_cached_whole_and_a_users_head_is_not(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE_ROOT", str(cache := tmp_path / "cache"))
    save_head(random_head(target := Checkpoint.open(tiny_llama)), tmp_path)
    kind.load_for_serving(str(tmp_path), target)
    assert not list(cache.glob("head-*"))
    made = kind.load_for_serving(source := str(SHIPPED / "smollm2-1.7b-instruct"), target)
    monkeypatch.setattr(kind, "load_head", None)
    cached = kind.load_for_serving(source, target)
    assert (cached.config, cached.card) == (made.config, made.card) and cached.token_map.equals(made.token_map)
    torch.testing.assert_close(cached.weights, load_head(source).weights, atol=0, rtol=0)
