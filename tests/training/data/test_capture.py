import pytest
import torch
from transformers import AutoModelForCausalLM

from draftwood.build_engine import build_engine
from draftwood.spec.config import EngineConfig
from draftwood.spec.datasets.conversation import Conversation
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.training.data.capture import Capture
from draftwood.training.data.jobs import Jobs
from draftwood.training.data.shards import Example, read_example, read_header, write_shard
from draftwood.training.recipe import Recipe
from tests.models import CHATML, tiny_model


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("target"))


@pytest.mark.parametrize("use_answers", [False, True])
def test_captured_features_and_labels_are_transformers_through_preemption(target, use_answers):
    given = [Conversation([{"role": "user", "content": f"a shared opening, {n}"}], "an answer") for n in range(6)]
    jobs = Jobs(given, Tokenizer.load(target), Recipe(max_answer_tokens=40, prompt_labels=20), use_answers)
    settings = {"draft": "off", "device": "cpu", "threads": 1, "max_step_rows": 24, "kv_cache_gb": 2e-4}
    capture = Capture(build_engine(EngineConfig(model=target, **settings)), jobs, (0, 2, 3))
    for job in range(6):
        capture.start(job)
    examples = []
    while capture.running:
        examples += [example for _, example in capture.step()]
    assert len(examples) == 6
    reference = AutoModelForCausalLM.from_pretrained(target)
    for example in examples:
        tokens, features, (label_ids, label_logprobs) = example.tokens, example.features, example.labels(1000)
        assert len(example.prompt_label_ids) == 20
        with torch.no_grad():
            result = reference(tokens[None].long(), output_hidden_states=True)
        states = torch.cat([result.hidden_states[layer][0, :-2] for layer in (0, 2, 3)], 1)
        assert ((features - states).norm(dim=1) / states.norm(dim=1)).max() < 0.05
        logprobs = result.logits[0, -len(label_ids) - 1 : -1].log_softmax(1).gather(1, label_ids.long())
        assert (logprobs - label_logprobs).abs().mean() < 0.05


@pytest.mark.parametrize("kv_cache_gb", [0.01, 4e-4], ids=["roomy", "preempting"])
def test_a_templates_opening_is_computed_once_and_every_example_is_unchanged(
    target, kv_cache_gb, monkeypatch, tmp_path
):
    texts = ["", *(f"{n} differs" for n in range(4)), *(f"the same for more than a whole page, {n}" for n in range(3))]
    given = [
        Conversation([{"role": "user", "content": text}], chat_template_kwargs={"enable_thinking": n % 2 == 0})
        for n, text in enumerate(texts)
    ]
    tokenizer = Tokenizer.load(target, "{{ enable_thinking }}{{ 'You are a long system prompt. ' * 2 }}" + CHATML)
    settings = {"draft": "off", "device": "cpu", "threads": 1, "max_step_rows": 24, "kv_cache_gb": kv_cache_gb}

    def captured():
        engine = build_engine(EngineConfig(model=target, **settings))
        capture = Capture(
            engine, Jobs(given, tokenizer, Recipe(max_answer_tokens=20, prompt_labels=30), False), (0, 2, 3)
        )
        commit, rows, examples = capture.recorder.commit, [], {}
        capture.recorder.commit = lambda commits, states: (
            rows.extend(r for _, _, rs in commits for r in rs),
            commit(commits, states),
        )
        for job in range(len(given)):
            capture.start(job)
        while capture.running:
            examples |= {job: tuple(example) for job, example in capture.step()}
        return examples, len(rows)

    shared, shared_rows = captured()
    monkeypatch.setattr("draftwood.training.data.capture.MAX_PAGE_BYTES", 0)
    apart, apart_rows = captured()
    torch.testing.assert_close(shared, apart, rtol=0, atol=0)
    assert shared_rows <= apart_rows - 2 * 64

    examples = {job: Example(*fields) for job, fields in shared.items()}
    write_shard(path := tmp_path / "shard", examples)
    torch.testing.assert_close({e.job: read_example(e) for e in read_header(path)[0]}, examples, rtol=0, atol=0)
    assert path.stat().st_size < sum(example.nbytes for example in examples.values()) - 5 * 64 * 192 * 2
