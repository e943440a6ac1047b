import json
import random

import pytest

from tests.models import tiny_model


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
