"""Apart from test_ranks.py, whose engine holds torch.distributed for as long as that file runs."""

import pytest
import torch

from draftwood.evals.quality import answer_logits
from tests.engines import make_engine
from tests.families import tiny_family
from tests.models import their_logits


@pytest.mark.parametrize("name", ["gpt-oss", "gemma3"])
def test_ranks_share_out_experts_sinks_and_norms_after_a_sum(name, tmp_path):
    folder, tokens = tiny_family(tmp_path, name), [11 * n % 259 for n in range(40)]
    model = make_engine(folder, tensor_parallel_size=2).model
    logits = torch.cat(list(answer_logits(model, tokens[:1], tokens[1:])))
    model.close()
    torch.testing.assert_close(logits, their_logits(folder, torch.tensor(tokens[:-1])), atol=2e-3, rtol=0)
