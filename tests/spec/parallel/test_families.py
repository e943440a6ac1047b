"""Apart from test_ranks.py, whose engine holds torch.distributed for as long as that file runs."""

import pytest
import torch

from draftwood.evals.quality import answer_logits
from draftwood.spec.scheduling.request import Request
from tests.adapters import lora_modules
from tests.engines import drive, make_engine
from tests.families import tiny_family
from tests.models import their_logits


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about the tables
@pytest.mark.parametrize("name", ["gpt-oss", "gemma3"])
def test_ranks_share_out_experts_sinks_adapters_and_norms_after_a_sum(name, tmp_path):
    folder, tokens = tiny_family(tmp_path / "base", name), [11 * n % 259 for n in range(40)]
    tables = {"target_modules": ["embed_tokens", "lm_head"]}
    modules = lora_modules(folder, tmp_path, all={"target_modules": "all-linear"}, tables=tables)
    requests = [Request(id=str(lora), prompt=tokens, max_tokens=4, lora=lora) for lora in ("all", None, "tables")]
    engine = make_engine(folder, tensor_parallel_size=2, lora_modules=modules)
    try:
        outputs = drive(engine, requests)[0]
        logits = torch.cat(list(answer_logits(engine.model, tokens[:1], tokens[1:])))
    finally:
        engine.model.close()
    expected = drive(make_engine(folder, lora_modules=modules), requests)[0]
    assert [output.tokens for output in outputs.values()] == [output.tokens for output in expected.values()]
    torch.testing.assert_close(logits, their_logits(folder, torch.tensor(tokens[:-1])), atol=2e-3, rtol=0)
