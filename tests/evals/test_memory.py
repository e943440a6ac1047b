import json

import pytest

from draftwood.cli import main
from draftwood.evals.gpu.random_model import LLAMA_8B

LLAMA_70B = LLAMA_8B | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}


@pytest.fixture
def plan(tmp_path):
    def run(*flags, **settings):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | settings))
        assert main(["plan", str(tmp_path), *map(str, flags), "--json", str(tmp_path / "plan.json")]) == 0
        return json.loads((tmp_path / "plan.json").read_text())

    return run


def test_seventy_billion_weights_take_two_cards_or_one_when_quantised(plan):
    two = plan("--memory-gb", 80, "--device", "cuda", "--max-model-len", "8K")
    assert two["weights_gb"] == pytest.approx((70.55e9 + 0.856e9) * 2 / 2**30, rel=0.002)  # with one layer for a draft
    assert two["pool_gb"] == 2.5
    assert (two["stages"]["count"], two["ranks"]["count"]) == (2, 2)
    assert plan("--memory-gb", 80, "--device", "cuda", "--quantize", "fp8")["stages"]["count"] == 1
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    assert 36 < plan("--memory-gb", 80, quantization_config=awq)["weights_gb"] < 42


def test_small_machines_need_more_stages_than_there_are_kv_heads(plan, capsys):
    small = plan("--memory-gb", 8, "--quantize", "int8", "--max-model-len", 2048)
    assert 11 <= small["stages"]["count"] <= 13 and small["ranks"] is None  # 68 GB, of which each can hold 7
    assert small["stages"]["each_gb"] <= 8 and "none is enough" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--memory-gb 8 --utilization 0.5", "--rate 1 --quantize int8"])
def test_a_flag_of_the_other_question_is_refused(flags, capsys):
    assert main(["plan", "anything", *flags.split()]) == 1
    assert "has no effect with" in capsys.readouterr().err
