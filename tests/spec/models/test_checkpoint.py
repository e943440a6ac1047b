import gc
import json
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from draftwood import LLM
from draftwood.drafts.eagle3.checkpoint import save_head
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.parallel.shard import Shard, ShardModel
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels.reference import ReferenceKernels
from tests.engines import answer, make_engine
from tests.families import tiny_family, tiny_wrapper
from tests.heads import random_head
from tests.models import CHATML, EOS, edit, edit_tensors, our_logits, tiny_model


def test_the_tokenizers_eos_ends_the_output_when_both_configs_name_another(tmp_path):
    engine = make_engine(tiny_model(tmp_path, eos_token_id=0))
    output = answer(engine, Request(id="a", prompt=[5], max_tokens=6, sampling=SamplingParams(logit_bias={EOS: 100})))
    assert (engine.info.eos_tokens, output.tokens, output.finish) == ({0, EOS}, [EOS], "stop")


def test_the_generation_config_gives_eos_tokens_and_sampling_defaults(tmp_path):
    folder = tiny_model(tmp_path)
    request = Request(id="a", prompt=[5, 6, 7], max_tokens=6)
    tokens = answer(make_engine(folder), request).tokens
    edit(tmp_path / "generation_config.json", eos_token_id=[2, tokens[2]], do_sample=True, temperature=0.6, top_k=20)
    engine = make_engine(folder)
    assert engine.info.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert answer(engine, request).tokens == tokens[: tokens.index(tokens[2]) + 1]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "awq .* version"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq .* bits"),
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 9.0, "partial_rotary_factor": 0.5}},
            "partial_rotary",
        ),
        ({"intermediate_size": 100}, "gate_proj"),
        ({"num_hidden_layers": 5}, "model.layers.4"),
        ({"num_hidden_layers": 3}, "tensor model.layers.3"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"scale_emb": 12}, "scale_emb"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"use_alibi": True}, "use_alibi"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"rotary_dim": 4}, "rotary_dim"),
        ({"model_type": "mixtral", "scoring_func": "sigmoid"}, "scoring_func"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Own"}, "architectures": ["OwnForCausalLM"]}, "OwnForCausalLM"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 4}, "chunked_attention"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_name(tmp_path, changes, named):
    folder = tiny_model(tmp_path)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=named) as refusal:
        make_engine(folder)
    assert "\n" not in str(refusal.value)


def test_keys_that_transformers_ignores_too_are_named_in_the_log(tmp_path, caplog):
    config = EngineConfig(model=tiny_model(tmp_path))
    edit(tmp_path / "config.json", unsloth_version="1", rope_interleaved=False, clip_qkv=0, norm_topk_prob=False)
    Checkpoint.from_config(config)
    assert not caplog.text
    edit(tmp_path / "config.json", residual_gain=2)
    edit(tmp_path / "generation_config.json", mirostat=2)
    Checkpoint.from_config(config)
    assert "residual_gain" in caplog.text and "mirostat" in caplog.text


@pytest.mark.parametrize(
    ("changes", "end"),
    [
        ({"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 16}}, 48),
        ({"sliding_window": 32}, 32),
        ({"sliding_window": 32, "use_sliding_window": False}, 128),
        ({"sliding_window": 32, "model_type": "mistral"}, 128),
    ],
)
def test_the_context_ends_where_an_attention_that_only_vllm_reads_would_start(tmp_path, changes, end):
    folder = tiny_model(tmp_path)
    edit(tmp_path / "config.json", max_position_embeddings=128, **changes)
    assert Checkpoint.open(folder).architecture.max_positions == end


def llm(folder, **settings):
    return LLM(folder, draft="off", threads=1, kv_cache_gb=0.01, **settings)


def test_suppressed_tokens_and_the_length_of_an_answer_follow_transformers(tmp_path):
    model, prompt = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path)), torch.tensor([[5, 6, 7]])
    plain = model.generate(prompt, max_new_tokens=6)[0, 3:].tolist()
    model.generation_config.update(suppress_tokens=[plain[2]], bad_words_ids=[plain[:2], [EOS]], max_new_tokens=7)
    model.generation_config.save_pretrained(tmp_path)
    expected = model.generate(prompt)[0, 3:].tolist()
    assert llm(tmp_path).generate([5, 6, 7], temperature=0).token_ids == expected != plain
    assert llm(tmp_path, generation_config="vllm").generate([5, 6, 7], temperature=0, max_tokens=6).token_ids == plain


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"typical_p": 0.5}, {"no_repeat_ngram_size": 2}], ids=str)
def test_a_way_of_decoding_that_we_lack_is_refused_with_the_flag_that_ignores_it(tmp_path, setting):
    folder = tiny_model(tmp_path)
    edit(tmp_path / "generation_config.json", **setting)
    with pytest.raises(UserError, match=f"{min(setting)}.*--generation-config vllm"):
        Checkpoint.from_config(EngineConfig(model=folder))
    assert Checkpoint.from_config(EngineConfig(model=folder, generation_config="vllm")).eos_tokens == {EOS}


def test_a_multimodal_checkpoints_eos_template_and_tables_are_found_where_it_keeps_them(tmp_path):
    model, config = tiny_wrapper(tmp_path, "qwen3_vl", eos_token_id=7), tmp_path / "config.json"
    for name in ("generation_config.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    settings = json.loads(config.read_text())
    del settings["tie_word_embeddings"]
    config.write_text(json.dumps(settings | {"text_config": settings["text_config"] | {"tie_word_embeddings": True}}))
    apart = Checkpoint.open(tmp_path)
    assert (apart.eos_tokens, apart.tokenizer.chat_template, apart.architecture.tied) == ({7, EOS}, CHATML, False)
    assert torch.equal(apart.output_weight(), model.lm_head.weight)
    edit_tensors(tmp_path / "model.safetensors", lambda own: own | {"lm_head.weight": None})
    tied = Checkpoint.open(tmp_path)
    assert tied.architecture.tied and tied.output_weight() is tied.embedding()


def test_the_weights_give_the_dtype_where_the_config_names_none(tmp_path):
    folder = tiny_model(tmp_path, dtype=torch.float16)
    edit(tmp_path / "config.json", dtype=None)
    assert Checkpoint.open(folder).architecture.dtype == torch.float16


LAYER = "model.layers.1.self_attn"


@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_every_tensor_is_used_or_cannot_matter(tmp_path, kind):
    file, tokens = Path(tiny_model(tmp_path, kind, num_hidden_layers=2)) / "model.safetensors", [5, 6, 7]
    expected, original = our_logits(tmp_path, tokens), file.read_bytes()
    idle = [
        f"{LAYER}.rotary_emb.inv_freq",
        f"{LAYER}.rotary_emb.cos_cached",
        f"{LAYER}.k_scale",
        f"{LAYER}.q_proj.activation_scale",
        "visual.proj.weight",
    ]
    edit_tensors(file, lambda own: own | dict.fromkeys(idle, torch.ones(1)) | {f"{LAYER}.o_proj.bias": torch.zeros(64)})
    assert torch.equal(our_logits(tmp_path, tokens), expected)
    strays = [f"{LAYER}.q_norm.weight", f"{LAYER}.o_proj.bias", f"{LAYER}.v_proj.weight_scale", "lm_head.bias"]
    changes = [{name: torch.ones(64)} for name in (*strays, "language_model.model.norm.weight")]
    for change in (*changes, {f"{LAYER}.k_proj.weight": None}, {"lm_head.weight": None}):
        file.write_bytes(original)
        edit_tensors(file, lambda own, change=change: own | change)
        with pytest.raises(UserError, match=min(change).removesuffix("_scale")):
            our_logits(tmp_path, tokens)


def test_the_first_tensor_rank_accounts_for_the_tensors(tmp_path):
    tiny_family(tmp_path, "biases")
    edit_tensors(tmp_path / "model.safetensors", lambda own: own | {f"{LAYER}.sinks": torch.ones(4)})
    kernels = ReferenceKernels()
    ShardModel(Shard.of(Checkpoint.open(tmp_path), 1, 2), kernels, 16, "none")
    with pytest.raises(UserError, match=f"{LAYER}.sinks"):
        ShardModel(Shard.of(Checkpoint.open(tmp_path), 0, 2), kernels, 16, "none")


def test_a_shard_left_from_another_save_is_refused(tmp_path):
    whole = Path(tiny_model(tmp_path)) / "model.safetensors"
    (tmp_path / "model-old.safetensors").write_bytes(whole.rename(tmp_path / "model-new.safetensors").read_bytes())
    with pytest.raises(UserError, match=r"model-new\.safetensors and model-old"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("name", "backend"), [("llama", "cpu"), ("gemma4", "cpu"), ("gpt-oss", "reference"), ("gpt2", "reference")]
)
def test_a_model_and_its_draft_serve_on_after_their_files_are_emptied(tmp_path, name, backend):
    folder = (tiny_model if name == "gpt2" else tiny_family)(tmp_path / "model", name)
    if name != "gpt2":
        (tmp_path / "draft").mkdir()
        save_head(random_head(Checkpoint.open(folder)), tmp_path / "draft")
    engine = make_engine(folder, backend=backend, draft="auto" if name == "gpt2" else str(tmp_path / "draft"))
    request = Request(id="a", prompt=[5, 6, 7], max_tokens=6, ignore_eos=True)
    expected = answer(engine, request).tokens
    gc.collect()
    assert not [own.path for own in psutil.Process().memory_maps() if own.path.startswith(str(tmp_path))]
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(b"")
    assert answer(engine, request).tokens == expected


@pytest.mark.parametrize(
    ("files", "name", "said"),
    [
        (["run/checkpoint-50/config.json", "run/checkpoint-100/config.json"], "run", "such as run/checkpoint-100$"),
        (["run/tokenizer.json", "run/checkpoint-50/adapter_config.json"], "run", "such as run/checkpoint-50$"),
        (["cache/snapshots/abc/config.json"], "cache", "such as cache/snapshots/abc$"),
        (["lora/adapter_config.json"], "lora", "--base-model.*no folder '/gone/base'"),
        (["draft/card.json"], "draft", "--draft"),
        (["llama/q4.gguf"], "llama", "GGUF"),
        ([], "smollm2:135m", "Ollama.*such as"),
        ([], "https://huggingface.co/org/name/tree/main", "pass the name in it, org/name$"),
        ([], "hf.co/org/name:Q4_K_M", "pass the name in it, org/name:Q4_K_M$"),
        ([], "https://huggingface.co/org/name/blob/main/a.gguf?download=true", "org/name:a.gguf$"),
        ([], "models/a.gguf", "no file"),
        ([], "my model", "no folder"),
    ],
)
def test_a_name_that_is_no_model_gets_one_line_on_what_to_pass(tmp_path, monkeypatch, files, name, said):
    monkeypatch.chdir(tmp_path)
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"base_model_name_or_path": "/gone/base"}')
    for load in (Checkpoint.open, *([] if "run/tokenizer.json" in files else [LLM])):
        with pytest.raises(UserError, match=said):
            load(name)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(UserError, match="no folder"):
        Checkpoint.open(tmp_path / "absent")
    with pytest.raises(UserError, match=r"no config\.json"):
        Checkpoint.open(tmp_path)
    weights = Path(tiny_model(tmp_path)) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"cannot read model\.safetensors"):
        Checkpoint.open(tmp_path)


WRONG_VALUES = [None, "2", "", -1, 0, 1.5, True, [], ["2"], {}, {"a": None}]
KEYS = {
    "config.json": "model_type architectures hidden_size num_key_value_heads head_dim rope_parameters rms_norm_eps "
    "max_position_embeddings vocab_size dtype tie_word_embeddings quantization_config",
    "generation_config.json": "eos_token_id temperature top_k suppress_tokens bad_words_ids max_new_tokens",
    "model.safetensors.index.json": "weight_map",
}


@pytest.mark.parametrize(("file", "key"), [(file, key) for file, keys in KEYS.items() for key in keys.split()])
def test_a_wrong_value_in_any_file_loads_or_is_refused_in_one_line(sharded, file, key):
    original, refused = (sharded / file).read_bytes(), 0
    try:
        for value in WRONG_VALUES:
            edit(sharded / file, **{key: value})
            try:
                assert our_logits(Checkpoint.from_config(EngineConfig(model=str(sharded))), [5]).isfinite().all(), value
            except UserError as error:
                assert "\n" not in str(error)
                refused += 1
    finally:
        (sharded / file).write_bytes(original)
    assert refused


@pytest.fixture(scope="module")
def sharded(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    AutoModelForCausalLM.from_pretrained(tiny_llama).save_pretrained(folder, max_shard_size="100KB")
    return folder
