import os
import shutil

import pytest
import torch

# Triton reads this when it is first imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session", autouse=True)
def cache_root(tmp_path_factory):
    """For every test and the processes that it starts, so that none writes in the home folder."""
    os.environ["DRAFTWOOD_CACHE_ROOT"] = str(root := tmp_path_factory.mktemp("cache"))
    os.environ.pop("DRAFTWOOD_CACHE_GB", None)
    yield
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.models import tiny_model

    return tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(autouse=True)
def subnormals():
    """A trainer turns them off for its process, and hypothesis refuses to draw floats without them."""
    yield
    torch.set_flush_denormal(False)
