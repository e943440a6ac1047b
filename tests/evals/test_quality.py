import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from draftwood.evals.quality import CHUNK_ROWS, answer_logits, compare_logits
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import Model
from draftwood.verify_kernels.reference import ReferenceKernels


def test_the_comparison_agrees_with_scipy_and_torch():
    reference, noise = torch.randn(2, 50, 30, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    logits, following = reference + 0.5 * noise, torch.arange(50) % 29
    reference[:, -1] = -torch.inf
    found = compare_logits(reference, logits, following.tolist())
    assert found.kl == pytest.approx(stats.entropy(reference.softmax(-1), logits.softmax(-1), axis=1).sum())
    assert found.loss == pytest.approx(torch.nn.functional.cross_entropy(logits, following, reduction="sum").item())
    assert 0 < found.same_top < found.positions == 50


@pytest.mark.parametrize("prompt_tokens", [1, CHUNK_ROWS, CHUNK_ROWS + 1, CHUNK_ROWS + 9])
def test_scored_positions_are_the_answers_own(tiny_llama, prompt_tokens):
    tokens = [7 * n % 259 for n in range(prompt_tokens + 20)]
    model = Model(Checkpoint.open(tiny_llama), ReferenceKernels(), 256)
    model.allocate(16)
    expected = AutoModelForCausalLM.from_pretrained(tiny_llama)(torch.tensor([tokens])).logits[0, -21:-1]
    logits = torch.cat(list(answer_logits(model, tokens[:prompt_tokens], tokens[prompt_tokens:])))
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


def test_coarser_weights_diverge_more_and_fail_the_threshold(evaluate, capsys):
    int8 = evaluate("--quality", "--quantize", "int8", "--max-kl", 1)
    int4 = evaluate("--quality", "--quantize", "int4", "--max-kl", 2 * int8["kl"]["value"], status=1)
    assert 0 < int8["kl"]["high"] < int4["kl"]["low"]
    assert int8["reference_perplexity"] == pytest.approx(int4["reference_perplexity"])
    assert "Failed: KL is above" in capsys.readouterr().out


def test_a_check_of_nothing_is_refused(evaluate):
    assert evaluate("--quality", status=1) is None
