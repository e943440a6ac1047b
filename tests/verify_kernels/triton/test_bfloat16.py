"""The precision that a card serves in."""

from draftwood.evals.selftest.checks import checks
from draftwood.evals.selftest.kernels import attention_error, linear_error
from draftwood.evals.selftest.layers import lora_error
from draftwood.verify_kernels.errors import UnsupportedError
from tests.verify_kernels.triton.marks import slow


def test_attention_and_a_layer_are_within_bfloat16s_rounding(bfloat16):
    assert 5e-4 < attention_error(bfloat16, ((20, 5),), heads=(2, 1, 32)) < 0.01
    assert 5e-4 < linear_error(bfloat16, 3, "gate") < 0.01
    assert 5e-4 < lora_error(bfloat16, 9, "qkv", ranks=(16, 4), inputs=64) < 0.01


@slow
def test_every_check_of_selftest_passes(bfloat16):
    errors = []
    for name, limit, measure in checks(bfloat16):
        try:
            errors.append((name, measure(), limit))
        except UnsupportedError:
            assert name in ("int16 KV cache", "int8 KV cache")
    assert not [(name, error) for name, error, limit in errors if not error <= limit]
