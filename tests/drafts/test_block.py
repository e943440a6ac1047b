from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

from draftwood.spec.errors import UserError
from tests.drafts.published import (
    LAYERS,
    REQUEST,
    assert_guesses,
    block_draft,
    guesses_along_a_chain,
    shaken,
    their_states,
)
from tests.engines import answer, drive, make_engine
from tests.models import edit, tiny_model

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 12}
SCALED = {"dflash_config": {"input_embedding_scale": 2.0, "output_multiplier": 1.5, "final_logit_softcapping": 4.0}}
ELSEWHERE = "run by `make test-exchange`"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("target"), "qwen3")


@pytest.mark.parametrize("changes", [{}, WINDOWS | SCALED, WINDOWS | {"is_causal": False}])
@torch.no_grad()
def test_dflash_guesses_as_its_own_package_does(target, tmp_path, changes):
    dflash = pytest.importorskip("dflash.model", reason=ELSEWHERE)
    draft = block_draft(tmp_path, **changes)
    edit(
        tmp_path / "config.json",
        dflash_config=changes.get("dflash_config", {}) | {"mask_token_id": 9, "target_layer_ids": [2, 0]},
    )
    tokens, found = guesses_along_a_chain(target, draft, 4)
    model, states = their_states(target, tokens[:-1])
    theirs, scale = dflash.DFlashDraftModel.from_pretrained(draft), 2 if "dflash_config" in changes else 1
    hidden = theirs(
        position_ids=torch.arange(len(tokens) + 4)[None],
        noise_embedding=scale * model.get_input_embeddings()(torch.tensor([[tokens[-1], 9, 9, 9, 9]])),
        target_hidden=dflash.extract_context_feature(states, theirs.target_layer_ids),
    )
    assert_guesses(found, theirs.compute_logits(hidden[0, 1:], model.lm_head))


@pytest.mark.parametrize(("kind", "vocabulary"), [("dflash", 100), ("dspark", 100), ("dspark", 259)])
@torch.no_grad()
def test_what_speculators_saves_guesses_as_its_classes_do(target, tmp_path, kind, vocabulary):
    speculators = pytest.importorskip("speculators", reason=ELSEWHERE)
    ids = torch.randperm(259)[:vocabulary].sort().values
    maps = {"t2d": torch.zeros(259, dtype=torch.bool).index_fill(0, ids, True), "d2t": ids - torch.arange(len(ids))}
    theirs = speculators.SpeculatorModel.registry[kind].from_training_args(
        Qwen3Config(**LAYERS),
        **maps if vocabulary < 259 else {},
        **{"verifier_name_or_path": target, "target_layer_ids": [1, 3], "draft_vocab_size": vocabulary},
        **{"block_size": 4, "mask_token_id": 9, "markov_rank": 8, "draft_attn_impl": "eager"},
    )
    trained = {name: weight for name, weight in theirs.named_parameters() if weight.requires_grad}
    theirs.load_state_dict(shaken({name: w * 40 if "w1" in name else w for name, w in trained.items()}), strict=False)
    theirs.save_pretrained(tmp_path)
    first = 0 if kind == "dspark" else 1
    tokens, found = guesses_along_a_chain(target, str(tmp_path), 4 - first)

    text = torch.tensor([[*tokens, *[0] * 8]])
    states, anchor = their_states(target, text[0].tolist())[1], torch.arange(text.shape[1])[None] == len(tokens) - 1
    features = torch.cat([states[1], states[3]], 2)
    logits = theirs._backbone_forward(features, text, anchor, states[-1], torch.zeros_like(text), max_anchors=1)[1][0]
    if kind == "dspark":
        before = torch.tensor([tokens[-1], *(proposals[0].token for proposals in found[:-1])])
        logits += theirs.markov_head.block_bias(prev_token_ids=before, hidden_states=None)
    assert_guesses(found, logits[first:], ids.tolist())


@pytest.mark.parametrize("settings", [WINDOWS, {"markov_rank": 8}])
def test_the_cpu_kernels_guess_as_the_reference_does(target, tmp_path, settings, monkeypatch):
    monkeypatch.setattr("draftwood.drafts.loader.draft_precision", lambda *_: "none")
    draft = block_draft(tmp_path, **settings)
    ours, expected = (guesses_along_a_chain(target, draft, 4, backend)[1] for backend in ("cpu", "reference"))
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("markov_rank", [0, 8])
def test_one_pass_gives_a_tree_and_no_output_changes_through_prefix_hits_and_preemption(target, tmp_path, markov_rank):
    requests = [replace(REQUEST, id=str(n), prompt=REQUEST.prompt + [7] * n, trace=True) for n in (0, 9, 30)]
    engine = make_engine(
        target, draft=block_draft(tmp_path, markov_rank), lookup=False, tree_rows=12, kv_cache_gb=2.2e-4
    )
    outputs, stats = drive(engine, requests)
    plain = make_engine(target)
    assert [outputs[r.id].tokens for r in requests] == [answer(plain, r).tokens for r in requests]
    assert any(step.preempted for step in stats)
    engine.add(requests[0])
    parents = [node.parent for node in [engine.step() for _ in range(3)][-1].outputs[0].tree]
    assert len(parents) == 12 > len(set(parents)) > 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conv_kernel_size": 2}, "DFlash 2"),
        ({"markov_head_type": "rnn"}, "markov_head_type=rnn"),
        ({"block_size": 100}, "block_size=100"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"mask_token_id": 259}, "mask_token_id"),
        ({"target_layer_ids": [1, 30]}, "reads layers"),
        ({"target_layer_ids": [1]}, "fc.weight"),
        ({"vocab_size": 300}, "another model"),
        ({"hidden_size": "wide"}, "malformed"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_by_name(target, tmp_path, changes, message):
    block_draft(tmp_path, 8)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        make_engine(target, draft=str(tmp_path))


def test_a_weight_that_we_would_not_use_is_refused_by_name(target, tmp_path):
    file = tmp_path / "model.safetensors"
    block_draft(tmp_path)
    save_file(load_file(file) | {"layers.0.self_attn.sinks": torch.ones(4)}, file)
    with pytest.raises(UserError, match="sinks"):
        make_engine(target, draft=str(tmp_path))
