"""The drafters that run a model, through the engine."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draftwood.drafts.eagle3.checkpoint import load_head
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.files.card import shipped_draft
from draftwood.drafts.vocabulary import Vocabulary, frequent_rows
from draftwood.evals.gpu.random_model import LLAMA_8B, TINY, RandomCheckpoint
from draftwood.spec.config import DEFAULT_MODEL
from draftwood.spec.errors import UserError
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from draftwood.spec.speculation.model_drafter import CONSIDERED, ModelDrafter
from draftwood.spec.speculation.tree import Tree
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.interface import Norm
from draftwood.verify_kernels.reference import ReferenceKernels
from tests.engines import drive, make_engine
from tests.heads import random_head
from tests.models import SMALL, tiny_model

EXPECTED = json.loads((Path(__file__).parent / "expected_360m.json").read_text())


def tokens_per_step(stats):
    return sum(step.tokens for step in stats) / sum(step.decoding for step in stats)


@pytest.fixture(scope="module")
def engine():
    return make_engine(DEFAULT_MODEL, draft="auto", lookup=False, kv_cache_gb=0.02, max_model_len=256, tree_rows=16)


def test_the_shipped_head_gives_the_chain_that_its_trainer_recorded(engine, monkeypatch):
    target = engine.model
    head = load_head(shipped_draft(target.checkpoint))
    whole = replace(head, weights=head.weights | {"lm_head": target.embedding}, vocabulary=torch.arange(49152))
    drafter = ModelDrafter(Eagle3Model(whole, target, 256, "none"), 1)
    drafter.model.allocate(engine.pool.size)
    monkeypatch.setattr(engine.drafter_set, "drafters", [drafter])
    engine.add(Request(id="chain", prompt=EXPECTED["ids"][:-1], max_tokens=9))
    assert engine.step().outputs[0].tokens == EXPECTED["ids"][-1:]
    node = Tree(engine.sequences["chain"], 8, 8).root
    for depth in EXPECTED["chain"]:
        tokens, chances = zip(*drafter.expand([node])[0][:4], strict=True)
        assert list(tokens) == depth["top_ids"]
        assert torch.tensor(chances).log().tolist() == pytest.approx(
            depth["logprobs"], abs=0.12
        )  # rounded weights and KV
        node = node.child(tokens[0])
    engine.abort("chain")


def test_the_head_drafts_as_well_after_a_prefix_hit(engine):
    messages = [{"role": "user", "content": "Explain in a few sentences why the sky is blue and why sunsets are red."}]
    request = Request(id="a", prompt=Tokenizer.load(DEFAULT_MODEL).encode_chat(messages), max_tokens=32)
    (first, cold), (second, warm) = drive(engine, [request]), drive(engine, [request])
    assert second["a"].cached_tokens > first["a"].cached_tokens
    assert second["a"].tokens == first["a"].tokens
    assert tokens_per_step(cold) > 2.5
    assert tokens_per_step(warm) >= 0.85 * tokens_per_step(cold)


def test_a_head_for_another_model_is_refused_by_name(engine):
    with pytest.raises(UserError, match=r"made for .*360M"):
        make_engine(SMALL, draft=str(shipped_draft(engine.model.checkpoint)), quantize="int8")


def test_auto_falls_back_to_lookup_and_says_so(tiny_llama):
    assert make_engine(tiny_llama, draft="auto").info.draft.startswith("lookup (no draft ships")


def test_a_model_that_drafts_for_itself_is_always_right_through_prefix_hits(tiny_llama):
    engine = make_engine(tiny_llama, draft=tiny_llama, backend="reference", lookup=False, tree_rows=5, tree_width=1)
    prompt = list(range(3, 43))
    for _ in range(3):  # each turn shares pages that the last one filled while decoding
        outputs, stats = drive(engine, [Request(id="a", prompt=prompt, max_tokens=31, ignore_eos=True)])
        assert tokens_per_step(stats) == 5
        prompt = prompt + outputs["a"].tokens
    assert outputs["a"].cached_tokens > 80


def test_a_drafter_uses_the_targets_noise_when_sampling(tiny_llama):
    engine = make_engine(tiny_llama, draft=tiny_llama, lookup=False, tree_rows=2)
    sampling = SamplingParams(temperature=1.0, top_k=CONSIDERED)
    request = Request(id="a", prompt=[3], max_tokens=200, ignore_eos=True, sampling=sampling)
    assert tokens_per_step(drive(engine, [request])[1]) > 1.8


def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match="another tokenizer"):
        make_engine(tiny_model(tmp_path), draft=SMALL)


def test_the_vocabulary_scores_the_latest_rare_tokens():
    weight, norm, x = torch.randn(9000, 8), Norm(torch.ones(8), 0.0), torch.ones(1, 8)
    vocabulary = Vocabulary(weight, list(range(9000)), 4096, norm, ReferenceKernels(), "none")
    vocabulary.include([*range(6000, 9000), 7])
    assert set(vocabulary.tokens) == {*range(4096), *range(9000 - 1024, 9000)}
    torch.testing.assert_close(vocabulary.linear(x), x @ weight[vocabulary.tokens].T)


def test_a_larger_target_gets_a_larger_vocabulary(engine):
    small, large = (RandomCheckpoint.shaped(settings).architecture for settings in (TINY, LLAMA_8B))
    assert [frequent_rows(shape) for shape in (small, engine.model.architecture, large)] == [4096, 8192, 16384]


def test_past_its_training_context_a_head_sees_only_the_near_half(tiny_llama):
    target = make_engine(tiny_llama).model
    head = random_head(target.checkpoint, max_positions=128)
    served = Eagle3Model(head, target, 256, "none")
    served.allocate(16)
    states, features, pages = [*torch.randn(3, 200, head.config.hidden_size)], torch.randn(1, 64), range(16)

    def logits(position, changed_key=None):
        tokens = [9 if key == changed_key else 5 for key in range(1, position)]
        before, at = Rows.chain(pages, 1, position - 1), Rows.chain(pages, position, 1)
        served.follow(states, list(range(position - 1)), tokens, Batch.of([before], features.device))
        return served.guess(features.clone(), [5], Batch.of([at], features.device), 0)[1]

    def sees(position, key):
        return not torch.equal(logits(position, key), logits(position))

    assert sees(120, key=1)
    assert [sees(200, key) for key in (73, 136, 137)] == [False, False, True]
