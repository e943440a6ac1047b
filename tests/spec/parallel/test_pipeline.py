"""Stages in processes of their own give one process's bits."""

import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from draftwood.drafts.eagle3.checkpoint import save_head
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.scheduling.request import Request
from tests.adapters import lora_modules
from tests.drafters import RightDrafter, WrongDrafter
from tests.engines import drive, make_engine
from tests.families import DELTA, tiny_family
from tests.gguf_files import converted
from tests.heads import random_head


def mixed_requests(count, max_tokens):
    rng = random.Random(0)
    stem = rng.choices(range(259), k=40)
    return [
        Request(
            id=str(n),
            prompt=stem[: rng.choice([1, 33, 40])],
            max_tokens=rng.randint(2, max_tokens),
            ignore_eos=True,
            logprobs=2,
            prompt_logprobs=1 if n == 3 else None,
            sampling=SamplingParams(temperature=n % 2, seed=n, presence_penalty=n % 3),
        )
        for n in range(count)
    ]


def results(outputs):
    return {name: (own.tokens, own.logprobs, own.prompt_logprobs) for name, own in outputs.items()}


def drafters(expected):
    answers = {name: output.tokens for name, output in expected.items()}
    return [WrongDrafter(answers), RightDrafter(answers)]


def test_three_stages_with_recurrent_layers_give_the_same_bits_with_steps_in_flight(tmp_path):
    folder = tiny_family(tmp_path, "qwen3.5", num_hidden_layers=8, layer_types=DELTA["layer_types"] * 2)
    settings, requests, rng = (
        {"quantize": "int8", "max_step_rows": 24, "max_num_seqs": 6, "kv_cache_gb": 0.02},
        mixed_requests(9, 24),
        random.Random(0),
    )
    requests += [replace(request, id=f"{request.id} again") for request in requests[:4]]
    expected, _ = drive(make_engine(folder, **settings), requests)
    engine = make_engine(folder, drafters(expected), pipeline_parallel_size=3, tree_rows=5, **settings)
    with closing(engine.model):
        in_flight, execute = [], engine.runner.execute
        engine.runner.execute = lambda plan: in_flight.append(len(engine.started)) or execute(plan)
        outputs, stats = drive(engine, requests, lambda: rng.random() < 0.7)
    assert results(outputs) == results(expected)
    assert max(in_flight) == 2 and any(step.accepted for step in stats)
    assert any(output.cached_tokens for output in outputs.values())


def test_stages_of_a_gguf_file_serve_adapters_and_a_head_with_the_same_bits(tmp_path):
    base, head = tiny_family(tmp_path / "base", "llama", num_hidden_layers=4, intermediate_size=128), tmp_path / "head"
    file = converted(base, tmp_path / "model.gguf", "Q8_0")
    head.mkdir()
    save_head(random_head(Checkpoint.open(file), aux_layers=(0, 2, 3)), head)
    loras = lora_modules(base, tmp_path, one={}, two={"target_modules": "all-linear"})
    settings = {"draft": str(head), "lookup": False, "lora_modules": loras, "tree_rows": 6, "kv_cache_gb": 0.02}
    requests = [replace(own, lora=[None, "one", "two"][n % 3]) for n, own in enumerate(mixed_requests(6, 24))]
    expected, _ = drive(make_engine(file, **settings), requests)
    engine = make_engine(file, pipeline_parallel_size=2, **settings)
    with closing(engine.model):
        outputs, stats = drive(engine, requests)
    assert results(outputs) == results(expected)
    assert {source for step in stats for source, _ in step.drafted} == {"head"}


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_stages_run_inside_the_graphs(tmp_path, monkeypatch):
    folder = tiny_family(tmp_path, "llama", num_hidden_layers=2)
    requests = [Request(id=str(n), prompt=[5, 9, 7 + n], max_tokens=6) for n in range(2)]
    expected, _ = drive(make_engine(folder, backend="reference"), requests)
    monkeypatch.setattr(StepCosts, "measure", lambda *_: StepCosts({1: 1.0, 16: 1.1}))  # slow in the interpreter
    settings = {"backend": "triton", "device": "auto", "tree_rows": 5, "max_model_len": 16, "max_num_seqs": 2}
    engine = make_engine(folder, drafters(expected), pipeline_parallel_size=2, **settings)
    with closing(engine.model):
        outputs, stats = drive(engine, requests)
    assert results(outputs) == results(expected)
    assert all(runner.latest for runner in engine.runner.runners) and any(step.accepted for step in stats)
