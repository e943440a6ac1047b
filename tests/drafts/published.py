"""Random block drafts and MTP layers, as their publishers write them, and what the engine guesses with them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Qwen3Config

from draftwood.spec.scheduling.request import Request
from draftwood.spec.speculation.tree import Tree
from tests.drafters import RightDrafter
from tests.engines import answer, make_engine
from tests.models import edit

LAYERS = {
    **{"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2},
}
REQUEST = Request(id="a", prompt=list(range(3, 43)), max_tokens=40, ignore_eos=True)


def shaken(weights):
    return {name: weight + 0.3 * torch.randn_like(weight) * (weight.ndim == 1) for name, weight in weights.items()}


def change_tensors(file, changes):
    """`None` removes one."""
    tensors = {name: tensor.clone() for name, tensor in (load_file(file) | changes).items() if tensor is not None}
    save_file(tensors, file, {"format": "pt"})


def block_draft(folder, markov_rank=0, **changes):
    """As z-lab writes DFlash, or with a Markov head as DeepSpec writes DSpark."""
    torch.manual_seed(0)
    config = Qwen3Config(**LAYERS, block_size=5, num_target_layers=4, **changes)
    weights = AutoModel.from_config(config).state_dict()
    weights |= {"fc.weight": torch.randn(64, 128) / 20, "hidden_norm.weight": torch.ones(64)}
    own = {"mask_token_id": 200, "target_layer_ids": [0, 0]}
    if markov_rank:
        weights |= {f"markov_head.markov_w{side}.weight": torch.randn(259, markov_rank) / 2 for side in (1, 2)}
        weights |= {"lm_head.weight": torch.randn(259, 64) / 5, "confidence_head.proj.bias": torch.zeros(1)}
        own |= {"architectures": ["Qwen3DSparkModel"], "markov_rank": markov_rank}
    else:
        del weights["embed_tokens.weight"]
        own = {"architectures": ["DFlashDraftModel"], "dflash_config": own | getattr(config, "dflash_config", {})}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config.to_dict() | own))
    save_file(shaken(weights), folder / "model.safetensors")
    return str(folder)


def dflash2_draft(folder, **changes):
    """As z-lab writes DFlash 2. The changes go into `dflash_config`."""
    own = {"block_size": 5, "conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16}
    windows = {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True, "sliding_window": 12}
    block_draft(folder, dflash_config=own | changes, is_causal=False, **windows)
    edit(folder / "config.json", architectures=["DFlash2DraftModel"], block_size=None)
    weights = {f"candidate_selector.{side}_codebook": torch.randn(259, 8) / 2 for side in ("predecessor", "successor")}
    weights["candidate_selector.hidden_projection.weight"] = torch.randn(8, 64) / 8
    for module in (f"layers.{layer}.{part}_conv" for layer in range(2) for part in ("attention", "mlp")):
        weights[f"{module}.base_kernel"] = torch.randn(2, 3, 64) / 2
        weights[f"{module}.kernel_projection.weight"] = torch.randn(24, 64) / 20
    change_tensors(folder / "model.safetensors", weights)
    return str(folder)


def add_mtp_layer(folder):
    """Returns the layer and its last norm, as a model of transformers' with no other."""
    config, file = AutoConfig.from_pretrained(folder), Path(folder) / "model.safetensors"
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    layer = AutoModel.from_config(config).eval()
    layer.load_state_dict(shaken(layer.state_dict()))
    norms = shaken({f"pre_fc_norm_{name}.weight": torch.zeros(64) for name in ("embedding", "hidden")})
    weights = layer.state_dict() | norms | {"fc.weight": torch.randn(64, 128) / 10}
    own = {f"mtp.{name}": weight for name, weight in weights.items() if not name.startswith("embed")}
    save_file(load_file(file) | own, file, {"format": "pt"})
    return layer, own


def guesses_along_a_chain(target, draft, depths, backend="reference"):
    """After a prompt and some kept paths: the tokens so far, and each depth's proposals after the likeliest."""
    right = RightDrafter({"a": answer(make_engine(target, backend=backend), REQUEST).tokens})
    engine = make_engine(target, draft=draft, lookup=False, backend=backend, tree_rows=6, max_step_rows=24)
    [drafter] = engine.drafter_set.drafters
    engine.drafter_set.drafters.insert(0, right)
    engine.add(REQUEST)
    assert sum(len(engine.step().stats.accepted) for _ in range(5)) > 2
    node, found = Tree(*engine.scheduler.plan().decoding.popitem(), depths).root, []
    with torch.inference_mode():
        for _ in range(depths):
            assert drafter.can_expand(node)
            found.append(drafter.expand([node])[0])
            node = node.child(found[-1][0].token)
    return engine.sequences["a"].tokens, found


@torch.no_grad()
def their_states(target, tokens):
    model = AutoModelForCausalLM.from_pretrained(target)
    return model, model(torch.tensor([tokens]), output_hidden_states=True).hidden_states


def assert_guesses(found, logits, ids=None, tolerance=1e-3):
    for proposals, row in zip(found, logits, strict=True):
        tokens = [token if ids is None else ids.index(token) for token, _ in proposals]
        expected = row.detach().softmax(0)
        torch.testing.assert_close(torch.tensor([p for _, p in proposals]), expected[tokens], atol=tolerance, rtol=0)
        assert expected[tokens[0]] > expected.max() - 2 * tolerance
