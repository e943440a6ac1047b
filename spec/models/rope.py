"""Rotary position embeddings, with the frequencies that transformers computes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.verify_kernels.batch import MAX_TREE_ROWS


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # head_dim / 2 of them
    amplitude: float
    max_positions: int

    @classmethod
    def of(cls, config: Any, name: str = "it") -> "Rope":
        """`config` is transformers'."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        settings, positions = config.rope_parameters, config.max_position_embeddings
        kind = settings.get("rope_type", "default")
        dim = head_dim_of(config)
        if settings.get("partial_rotary_factor", 1) != 1:
            raise UserError(f"{name} rotates only part of each head (partial_rotary_factor), which is not supported")
        if kind in ("default", "dynamic"):  # dynamic scaling starts past max_position_embeddings, where we stop
            frequencies, amplitude = 1 / settings["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
        elif kind in ("linear", "yarn", "llama3"):
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            raise UserError(f"{name} uses {kind} RoPE scaling, which is not supported")
        if kind == "yarn":
            positions = max(positions, int(settings["original_max_position_embeddings"] * (settings["factor"] or 1)))
        return cls(tuple(frequencies.tolist()), amplitude, positions)

    def table(self, max_len: int, device: torch.device) -> Tensor:
        """[positions, head_dim]: cosines, then sines, with room for a tree past the last position."""
        angles = torch.outer(torch.arange(max_len + MAX_TREE_ROWS + 1).float(), torch.tensor(self.frequencies))
        # In float64 the last bit of a cosine does not depend on how torch split the work.
        return (torch.cat([angles.double().cos(), angles.double().sin()], 1) * self.amplitude).float().to(device)
