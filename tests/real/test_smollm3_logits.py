"""SmolLM3-3B's real weights against transformers. `make test-real` runs this."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from draftwood.spec.models.checkpoint import Checkpoint
from tests.models import our_logits, their_logits

pytestmark = pytest.mark.skipif(not os.environ.get("REAL_MODEL_TESTS"), reason="needs REAL_MODEL_TESTS=1")

MODEL = "HuggingFaceTB/SmolLM3-3B"
TEXT = (
    "The lighthouse keeper counted 214 steps, then wrote:\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n\n"
    "Why does it fail on an empty list? Parce que la longueur est nulle, et qu'on ne divise pas par zéro."
)
GB = 1e9


def test_its_logits_match_transformers_at_each_precision():
    checkpoint = Checkpoint.open(MODEL)
    tokens = torch.tensor(checkpoint.tokenizer.hf.encode(TEXT))
    expected = their_logits(MODEL, tokens)
    assert_close(our_logits(checkpoint, tokens, "reference"), expected, atol=5e-4, rtol=0)
    assert_close(our_logits(checkpoint, tokens), expected, atol=2e-2, rtol=0)  # the C++ sums in another order
    for quantize, most_kl in (("none", 1e-3), ("int8", 1e-2)):
        ours = our_logits(checkpoint, tokens, dtype=torch.bfloat16, quantize=quantize).log_softmax(-1)
        assert torch.nn.functional.kl_div(ours, expected.softmax(-1), reduction="batchmean") < most_kl


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_it_at_int8_peaks_below_its_weights_and_its_pool_and_1_5_gb():
    """The pool is small, since its untouched pages would otherwise hide as much."""
    code = f"import draftwood; draftwood.LLM({MODEL!r}, quantize='int8', kv_cache_gb=0.05, draft='lookup')"
    status = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(open('/proc/self/status').read())"], text=True
    )
    [peak_kib] = (int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))
    model = Checkpoint.open(MODEL).architecture
    weights = model.block_weight_count + model.vocab_size * model.hidden_size
    assert peak_kib * 1024 < weights + 0.05 * GB + 1.5 * GB
