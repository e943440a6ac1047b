import pytest

from tests.spec.parallel.scale_models import random_head, uneven_model


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    return uneven_model(tmp_path_factory.mktemp("uneven"))


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    return random_head(tmp_path_factory.mktemp("head"))
