from dataclasses import replace

import pytest

from draftwood.drafts.eagle3.checkpoint import save_head
from draftwood.drafts.remedy import remedy
from draftwood.spec.config import EngineConfig
from draftwood.spec.models.checkpoint import Checkpoint
from tests.heads import random_head
from tests.models import tiny_model


@pytest.mark.parametrize(
    ("draft", "if_none_ships", "if_one_ships"),
    [
        ("off", None, None),
        ("auto", "distill", "adapt"),
        ("lookup", "distill", "auto"),
        ("small", "distill", "auto"),
        ("head", "adapt", "auto"),
        ("trained on", "adapt", "adapt"),
        ("shipped", "adapt", "adapt"),
    ],
)
def test_the_remedy_suits_the_model_and_its_draft(
    tiny_llama, tmp_path, monkeypatch, draft, if_none_ships, if_one_ships
):
    head = random_head(target := Checkpoint.open(tiny_llama))
    paths = {"head": tmp_path / "a", "trained on": tmp_path / "b", "shipped": tmp_path / "weights" / "c"}
    for name, path in paths.items():
        path.mkdir(parents=True)
        save_head(replace(head, card=head.card | {"lineage": [{"name": "c"}] * (name == "trained on")}), path)
    config = EngineConfig(draft=str((paths | {"small": tiny_llama}).get(draft, draft)))
    assert remedy(config, target) == if_none_ships
    monkeypatch.setattr("draftwood.drafts.files.card.SHIPPED", tmp_path / "weights")
    assert remedy(config, target) == if_one_ships
    assert remedy(replace(config, tree_rows=4), target) is None


def test_a_model_on_the_general_path_has_none(tmp_path):
    assert remedy(EngineConfig(), Checkpoint.open(tiny_model(tmp_path, "gpt2"))) is None
