import json
import random

import pytest

from draftwood.cli import main
from tests.models import tiny_model
from tests.training.commands import command


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Mild weights make its answers regular enough to learn in seconds."""
    return tiny_model(tmp_path_factory.mktemp("target"), initializer_range=0.04)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    rows = ({"prompt": "".join(rng.choices("abcdefgh ", k=12)), "answer": "bead " * 6} for _ in range(120))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="session")
def draft(target, prompts, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "draft"
    assert main(command(target, out, "--prompts", prompts, "--data", out.parent / "data")) == 0
    return out
