"""Graphs that were captured for one mix of adapters serve any other."""

import random

import pytest

from draftwood.spec.runners.cuda_graph.runner import GraphRunner
from draftwood.spec.scheduling.request import Request
from tests.engines import drive, make_engine
from tests.spec.runners.cuda_graph.conftest import ON_GPU
from tests.spec.runners.cuda_graph.test_runner import PROMPT, assert_same, expect, knowing
from tests.verify_kernels.triton.marks import slow

lora_modules = pytest.importorskip("tests.adapters", reason="needs peft").lora_modules

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about the tables


@pytest.fixture(scope="module")
def modules(folder, tmp_path_factory):
    tables = {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "r": 2}
    return lora_modules(folder, tmp_path_factory.mktemp("loras"), all={"target_modules": "all-linear"}, tables=tables)


@pytest.mark.parametrize("whole", [pytest.param(True, marks=() if ON_GPU else slow), False])
def test_each_sequence_keeps_its_adapter_as_the_batch_changes(padded, folder, head, modules, whole):
    rng, count = random.Random(0), 3 if whole and not ON_GPU else 7
    requests = [
        Request(
            id=str(n),
            prompt=PROMPT,
            max_tokens=rng.randint(3, count + 1),
            lora=["all", "tables", None][n % 3],
            logprobs=n % 2 or None,
            prompt_logprobs=1 if n == 1 else None,
        )
        for n in range(count)
    ]
    expected = expect(make_engine(folder, backend="reference", lora_modules=modules), requests)
    assert len({tuple(expected[id].tokens[:3]) for id in "012"}) == 3
    draft = {"draft": "off"} if whole and not ON_GPU else {"draft": head, "lookup": False}
    engine = padded(whole=whole, tree_rows=3, lora_modules=modules, **draft)
    engine.drafter_set.drafters.insert(0, knowing(expected))
    outputs, stats = drive(engine, requests, lambda: whole or rng.random() < 0.6)
    assert isinstance(engine.runner, GraphRunner)
    assert_same(outputs, expected)
    assert any(step.accepted for step in stats)
