import os

import pytest
import torch

# Triton reads this when it is first imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.models import tiny_model

    return tiny_model(tmp_path_factory.mktemp("tiny-llama"))
