import pytest
import torch

from draftwood.verify_kernels.backends import load_kernels


@pytest.mark.parametrize(("rows", "vocab", "count"), [(1, 12, 12), (19, 259, 1), (3, 70_001, 12)])
def test_the_best_logprobs_are_torchs_with_ties_to_the_first(rows, vocab, count):
    kernels, logits = load_kernels("triton"), (4 * torch.randn(rows, vocab) - 20 * torch.arange(rows)[:, None]).round()
    logits[0, 1] = -torch.inf
    logprobs, columns = kernels.graphs.top_logprobs(logits.to(kernels.device), count)
    expected, order = logits.log_softmax(1).sort(descending=True, stable=True)
    assert columns.tolist() == order[:, :count].tolist()
    torch.testing.assert_close(logprobs.cpu().exp(), expected[:, :count].exp(), atol=1e-6, rtol=1e-4)


def test_logits_that_are_no_numbers_still_give_real_columns():
    kernels, logits = load_kernels("triton"), torch.full((2, 21), torch.nan)
    logits[1, 7], logits[1, 8] = 1.0, torch.inf
    assert kernels.graphs.top_logprobs(logits.to(kernels.device), 3)[1].tolist() == [[0, 1, 2], [7, 0, 1]]
