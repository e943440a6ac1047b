"""Real gateways and benchmark clients against real servers, all on loopback: `make test-gateways`."""

import os

import pytest

from tests.gateways.programs import draftwood

collect_ignore_glob = [] if os.environ.get("GATEWAYS_VENV") else ["test_*.py"]


@pytest.fixture(scope="session")
def server():
    with draftwood() as running:
        yield running
