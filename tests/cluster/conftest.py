"""Servers of many processes, all on loopback: `make test-cluster`."""

import os

import pytest

from tests.adapters import adapt
from tests.server.running import serve
from tests.spec.parallel.scale_models import random_head, uneven_model

collect_ignore_glob = [] if os.environ.get("CLUSTER_TESTS") else ["test_*.py"]


@pytest.fixture(scope="session")
def engine_flags(tmp_path_factory):
    """A model with an adapter, and a fixed tree, since the controller would soon stop asking an untrained head."""
    model = uneven_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    adapt(model, adapter := tmp_path_factory.mktemp("adapter"))
    draft = random_head(tmp_path_factory.mktemp("head"))
    return [model, "--draft", draft, "--tree-rows", 4, f"--lora-modules=sql={adapter}"]


@pytest.fixture(scope="session")
def single(engine_flags):
    with serve(*engine_flags) as server:
        yield server
