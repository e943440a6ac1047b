"""A tiny target with three KV heads and every bias, and an untrained head for it."""

import torch

from draftwood.drafts.eagle3.checkpoint import save_head
from draftwood.drafts.eagle3.config import Eagle3Checkpoint, Eagle3Config
from tests.models import tiny_model


def uneven_model(folder, **config):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    return tiny_model(folder, attention_bias=True, mlp_bias=True, **heads | config)


def random_head(folder):
    sizes = {"hidden_size": 96, "target_hidden_size": 96, "intermediate_size": 64, "vocab_size": 259}
    attention = {"heads": 2, "kv_heads": 1, "head_dim": 16, "max_positions": 512}
    rope = {"rope_type": "default", "rope_theta": 1e4}
    config = Eagle3Config(**sizes, **attention, eps=1e-6, aux_layers=(1, 2, 3), rope_parameters=rope)
    random = torch.Generator().manual_seed(0)
    weights = {name: 0.2 * torch.randn(shape, generator=random) for name, shape in config.shapes().items()}
    save_head(Eagle3Checkpoint(name="random", config=config, weights=weights, vocabulary=torch.arange(259)), folder)
    return str(folder)
