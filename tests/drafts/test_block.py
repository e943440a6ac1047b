from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3Config

from draftwood.drafts.block.model import BlockModel
from draftwood.drafts.loader import read_draft
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import load_model
from draftwood.spec.sampling.params import SamplingParams
from draftwood.verify_kernels.reference import ReferenceKernels
from tests.drafts.published import (
    LAYERS,
    REQUEST,
    assert_guesses,
    block_draft,
    change_tensors,
    dflash2_draft,
    guesses_along_a_chain,
    shaken,
    their_states,
)
from tests.engines import answer, drive, make_engine
from tests.families import tiny_family
from tests.models import edit, tiny_model

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 12}
SCALED = {"dflash_config": {"input_embedding_scale": 2.0, "output_multiplier": 1.5, "final_logit_softcapping": 4.0}}
ELSEWHERE = "run by `make test-exchange`"
DRAFTS = {
    "dflash": partial(block_draft, **WINDOWS, attention_bias=True),
    "dspark": partial(block_draft, markov_rank=8),
    "dflash2": dflash2_draft,
}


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


def among(candidates, scores):
    return scores.new_full((len(scores), 259), -torch.inf).scatter(1, candidates, scores)


@pytest.mark.parametrize("changes", [{}, SCALED["dflash_config"] | {"selector_top_k": 3}])
@torch.no_grad()
def test_dflash_2_guesses_as_its_own_package_does(target, tmp_path, changes):
    dflash = pytest.importorskip("dflash.model", reason=ELSEWHERE)
    tokens, found = guesses_along_a_chain(target, draft := dflash2_draft(tmp_path, **changes), 4)
    model, states = their_states(target, tokens[:-1])
    theirs, scale = dflash.DFlash2DraftModel.from_pretrained(draft), changes.get("input_embedding_scale", 1)
    hidden = theirs(
        position_ids=torch.arange(len(tokens) + 4)[None],
        noise_embedding=scale * model.get_input_embeddings()(torch.tensor([[tokens[-1], *[200] * 4]])),
        target_hidden=dflash.extract_context_feature(states, theirs.target_layer_ids),
    )[:, 1:]
    path = theirs.propose(hidden, torch.tensor(tokens[-1:]), model.lm_head, 0)[0][0].tolist()
    assert path == [proposals[0].token for proposals in found]
    # Each depth as a block of its own, so that the token before it is the path's and not one that was drawn.
    _, candidates, chances = theirs.propose(
        hidden[0, :, None], torch.tensor([tokens[-1], *path[:-1]]), model.lm_head, 1
    )
    assert_guesses(found, among(candidates[:, 0], chances[:, 0].log()))


@pytest.mark.parametrize(
    ("kind", "vocabulary", "first"),
    [("dflash", 100, 1), ("dspark", 100, 0), ("dspark", 259, 0), ("dflash2", 259, 1), ("dflash2", 259, 0)],
)
@torch.no_grad()
def test_what_speculators_saves_guesses_as_its_classes_do(target, tmp_path, kind, vocabulary, first):
    speculators = pytest.importorskip("speculators", reason=ELSEWHERE)
    ids = torch.randperm(259)[:vocabulary].sort().values
    maps = {"t2d": torch.zeros(259, dtype=torch.bool).index_fill(0, ids, True), "d2t": ids - torch.arange(len(ids))}
    theirs = speculators.SpeculatorModel.registry[kind].from_training_args(
        Qwen3Config(**LAYERS, **WINDOWS | {"sliding_window": 512} if kind == "dflash2" else {}),
        **maps if vocabulary < 259 else {},
        **{"verifier_name_or_path": target, "target_layer_ids": [1, 3], "draft_vocab_size": vocabulary},
        **{"block_size": 4, "mask_token_id": 9, "markov_rank": 8, "draft_attn_impl": "eager"},
        **{"sample_from_anchor": not first, "selector_rank": 8} if kind == "dflash2" else {},
    )
    trained = {name: weight for name, weight in theirs.named_parameters() if weight.requires_grad}
    trained |= {name: w * 40 for name, w in trained.items() if "w1" in name}
    trained |= {name: w + torch.randn_like(w) / 8 for name, w in trained.items() if "_conv" in name}  # or no-ops
    theirs.load_state_dict(shaken(trained), strict=False)
    theirs.save_pretrained(tmp_path)
    tokens, found = guesses_along_a_chain(target, str(tmp_path), 4 - first)

    text = torch.tensor([[*tokens, *[0] * 8]])
    states, anchor = their_states(target, text[0].tolist())[1], torch.arange(text.shape[1])[None] == len(tokens) - 1
    features = torch.cat([states[1], states[3]], 2)
    outputs = theirs._backbone_forward(features, text, anchor, states[-1], torch.zeros_like(text), max_anchors=1)
    hidden, logits = (output[0, first:] for output in outputs[:2])
    before = torch.tensor([tokens[-1], *(proposals[0].token for proposals in found[:-1])])
    if kind == "dspark":
        logits += theirs.markov_head.block_bias(prev_token_ids=before, hidden_states=None)
    if kind == "dflash2":
        logits = among(*theirs.candidate_selector.select(logits, hidden, before))
    assert_guesses(found, logits, ids.tolist())


@pytest.mark.parametrize("kind", DRAFTS)
def test_the_cpu_kernels_guess_as_the_reference_does(target, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("draftwood.verify_kernels.cpu.backend.CpuKernels.draft_quantize", "none")
    draft = DRAFTS[kind](tmp_path)
    ours, expected = (guesses_along_a_chain(target, draft, 4, backend)[1] for backend in ("cpu", "reference"))
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", DRAFTS)
def test_one_pass_gives_a_tree_and_no_output_changes_through_prefix_hits_and_preemption(target, tmp_path, kind):
    requests = [replace(REQUEST, id=str(n), prompt=REQUEST.prompt + [7] * n, trace=True) for n in (0, 9, 30)]
    engine = make_engine(target, draft=DRAFTS[kind](tmp_path), lookup=False, tree_rows=12, kv_cache_gb=2.2e-4)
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
        ({"conv_kernel_size": 2}, "conv_kernel_size"),
        ({"markov_head_type": "rnn"}, "markov_head_type=rnn"),
        ({"block_size": 100}, "block_size=100"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"mask_token_id": 259}, "mask_token_id"),
        ({"target_layer_ids": [1, 30]}, "reads layers"),
        ({"target_layer_ids": [1]}, "fc.weight"),
        ({"vocab_size": 300}, "another model"),
        ({"hidden_size": "wide"}, "malformed"),
        ({"num_hidden_layers": 1}, "weight layers.1"),
        ({"markov_rank": 0}, "markov_w1"),
        ({"markov_rank": 4}, "markov_w1"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
        ({"target_hidden_size": 32}, "target_hidden_size"),
        ({"use_swa": True}, "swa_window_size"),
        ({"is_neox_style": False}, "is_neox_style"),
        ({"speculators_model_type": "xpress"}, "xpress"),
        ({"dflash_config": {"attention_value_scale": 0.6}}, "attention_value_scale"),
        ({"dflash_config": {"projector_type": "domino"}}, "domino"),
        ({"dflash_config": {"a_future_feature": 3}}, "a_future_feature"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_by_name(target, tmp_path, changes, message):
    block_draft(tmp_path, 8)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        read_draft(tmp_path, Checkpoint.open(target))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conv_kernel_size": None}, "lacks the setting conv_kernel_size"),
        ({"conv_kernel_size": 6}, "conv_kernel_size=6"),
        ({"conv_kernel_size": 2}, "base_kernel"),
        ({"conv_group_size": 0}, "conv_group_size=0"),
        ({"conv_group_size": 24}, "conv_group_size=24"),
        ({"conv_group_size": 32}, "kernel_projection"),
        ({"selector_rank": 4}, "predecessor_codebook"),
        ({"selector_top_k": 0}, "selector_top_k=0"),
        ({"markov_rank": 8}, "markov_rank"),
        ({"draft_ffn_type": "moe"}, "draft_ffn_type"),
    ],
)
def test_a_dflash_2_that_does_not_fit_is_refused_by_name(target, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        read_draft(dflash2_draft(tmp_path, **changes), Checkpoint.open(target))


def test_a_selector_over_a_reduced_vocabulary_is_refused(target, tmp_path):
    dflash2_draft(tmp_path)
    change_tensors(tmp_path / "model.safetensors", {"lm_head.weight": torch.ones(9, 64), "d2t": torch.arange(9)})
    with pytest.raises(UserError, match="d2t and a candidate selector"):
        read_draft(tmp_path, Checkpoint.open(target))


def test_dflash_2s_parts_are_found_by_their_settings_and_under_either_name(target, tmp_path):
    expected, file = guesses_along_a_chain(target, dflash2_draft(tmp_path), 2), tmp_path / "model.safetensors"
    tables = {name: table for name, table in load_file(file).items() if "codebook" in name}
    change_tensors(file, dict.fromkeys(tables) | {f"{name}.weight": table for name, table in tables.items()})
    edit(tmp_path / "config.json", architectures=["DFlashDraftModel"])
    assert guesses_along_a_chain(target, str(tmp_path), 2) == expected


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_selector_with_fewer_candidates_than_a_tree_takes_changes_no_output(target, tmp_path, temperature, caplog):
    request = replace(REQUEST, sampling=SamplingParams(temperature=temperature, seed=1))
    engine = make_engine(target, draft=dflash2_draft(tmp_path, selector_top_k=1), lookup=False, tree_rows=12)
    assert answer(engine, request).tokens == answer(make_engine(target), request).tokens
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.parametrize(
    "name",
    ["layers.0.self_attn.sinks", "layers.0.self_attn.q_proj.bias", "layers.1.mlp.gate.weight", "fc.bias", "d2t_gate"],
)
def test_a_weight_that_we_would_not_use_is_refused_by_name(target, tmp_path, name):
    block_draft(tmp_path)
    change_tensors(tmp_path / "model.safetensors", {name: torch.ones(64)})
    with pytest.raises(UserError, match=name):
        read_draft(tmp_path, Checkpoint.open(target))


def test_the_makers_notes_on_training_are_passed_over(target, tmp_path, caplog):
    notes = {"num_anchors": 512, "loss_decay_gamma": 7.0, "attention_mode": "gqa", "confidence_head_alpha": 1.0}
    block_draft(tmp_path, 8, dflash_config=notes | {"projector_type": "dspark", "shift_label": False}, max_anchors=64)
    assert read_draft(tmp_path, Checkpoint.open(target)).first_guess == 0
    assert not caplog.records


def test_a_mask_embedding_beside_the_draft_is_refused_by_name(target, tmp_path):
    torch.save(torch.ones(64), tmp_path / "mask_embedding.pt")
    with pytest.raises(UserError, match="mask_embedding"):
        read_draft(block_draft(tmp_path), Checkpoint.open(target))


@pytest.mark.parametrize("kind", DRAFTS)
def test_the_model_loads_every_weight_that_the_reader_lets_through(target, tmp_path, kind):
    model = load_model(Checkpoint.open(target), ReferenceKernels(), 64)
    draft = read_draft(DRAFTS[kind](tmp_path), model.checkpoint)
    draft.weights.asked.clear()
    BlockModel(draft, model, 64, "none")
    assert draft.weights.tensors.keys() <= draft.weights.asked


def test_a_draft_in_fp8_is_read_with_its_scales(target, tmp_path):
    block_draft(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    module, codes = "layers.0.mlp.up_proj", torch.randn(96, 64).to(torch.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale": torch.tensor(0.5), "input_scale": torch.tensor(2.0)}
    change_tensors(tmp_path / "model.safetensors", {f"{module}.{name}": part for name, part in parts.items()})
    weights = read_draft(tmp_path, Checkpoint.open(target)).weights
    assert torch.equal(weights.tensor(f"model.{module}.weight").float(), codes.float() / 2)


SWA = {"use_swa": True, "swa_window_size": 20}


@pytest.mark.parametrize(
    ("own", "outer", "windows", "causal"),
    [
        ({}, {}, [None, None], (False, False)),
        ({}, WINDOWS, [12, None], (True, False)),
        (SWA, {}, [20, 20], (False, False)),
        (SWA | {"causal": True}, {}, [20, 20], (True, True)),
        (SWA, WINDOWS, [20, None], (True, False)),
        ({"causal": False}, WINDOWS, [12, None], (False, False)),
        ({"causal": False}, {"is_causal": True}, [None, None], (True, True)),
    ],
)
def test_windows_and_causality_are_resolved_as_vllm_does(target, tmp_path, own, outer, windows, causal):
    draft = read_draft(block_draft(tmp_path, dflash_config=own, **outer), Checkpoint.open(target))
    assert ([mixer.window for mixer in draft.weights.architecture.attentions.values()], draft.causal) == (
        windows,
        causal,
    )


def test_a_draft_may_read_the_last_layers_output(target, tmp_path):
    draft = block_draft(tmp_path)
    edit(tmp_path / "config.json", dflash_config={"mask_token_id": 9, "target_layer_ids": [0, 3]})
    engine = make_engine(target, draft=draft, lookup=False, tree_rows=6)
    assert engine.drafter_set.aux_layers == {1, 4}
    assert answer(engine, REQUEST).tokens == answer(make_engine(target), REQUEST).tokens


def test_gemmas_embeddings_are_scaled_for_those_drafts_that_were_trained_so(tmp_path):
    gemma = Checkpoint.open(tiny_family(tmp_path / "gemma", "gemma4 moe"))
    layer = AutoModelForCausalLM.from_pretrained(gemma.folder).get_input_embeddings()
    draft = block_draft(tmp_path / "draft")
    torch.testing.assert_close(read_draft(draft, gemma).embedding_scale * gemma.embedding()[7], layer(torch.tensor(7)))
    edit(tmp_path / "draft" / "config.json", speculators_model_type="dflash")
    assert read_draft(draft, gemma).embedding_scale == 1
    assert read_draft(block_draft(tmp_path / "own rows", 8), gemma).embedding_scale == 1
