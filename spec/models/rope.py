"""Rotary position embeddings, with the frequencies that transformers computes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.verify_kernels.batch import MAX_TREE_ROWS

TABLE_ROWS = 4096  # computed at a time


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # head_dim / 2 of them, or fewer where only the start of each head is rotated
    head_dim: int
    amplitude: float
    max_positions: int
    query_growth: tuple[float, int] | None = None  # queries grow by `1 + beta * log(1 + position // span)`

    @classmethod
    def of(cls, config: Any, name: str = "it", *, layer_type: str | None = None, partial: bool = False) -> "Rope":
        """`config` is transformers'. `partial` says whether the family heeds `partial_rotary_factor`."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        kind, positions = settings.get("rope_type", "default"), config.max_position_embeddings
        head_dim, share = head_dim_of(config), settings.get("partial_rotary_factor", 1)
        if share != 1 and not (partial or kind == "proportional"):
            raise UserError(f"{name} rotates only part of each head (partial_rotary_factor), which is not supported")
        if kind in ("default", "dynamic"):  # dynamic scaling starts past max_position_embeddings, where we stop
            dim = int(head_dim * share)
            frequencies, amplitude = 1 / settings["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
        elif kind in ("linear", "yarn", "llama3", "longrope", "proportional") and kind in ROPE_INIT_FUNCTIONS:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        else:
            raise UserError(f"{name} uses {kind} RoPE scaling, which is not supported")
        if kind == "yarn":
            positions = max(positions, int(settings["original_max_position_embeddings"] * (settings["factor"] or 1)))
        if kind == "longrope":  # past this, transformers changes the frequencies of the tokens already read
            positions = min(positions, settings["original_max_position_embeddings"])
        return cls(tuple(frequencies.tolist()), head_dim, amplitude, positions)

    @property
    def head_order(self) -> list[int] | None:
        """The kernels rotate a head's first half with its second. Queries and keys in this order suit that."""
        pairs, half = len(self.frequencies), self.head_dim // 2
        if pairs == half:
            return None
        return [
            *range(pairs),
            *range(2 * pairs, pairs + half),
            *range(pairs, 2 * pairs),
            *range(pairs + half, 2 * half),
        ]

    def table(self, max_len: int, device: torch.device) -> Tensor:
        """[positions, head_dim]: cosines, then sines, with room for a tree past the last position."""
        table, pairs = torch.zeros(max_len + MAX_TREE_ROWS + 1, 2, self.head_dim // 2), len(self.frequencies)
        table[:, 0] = 1
        for part, positions in zip(table.split(TABLE_ROWS), torch.arange(len(table)).split(TABLE_ROWS), strict=True):
            # In float64 the last bit of a cosine does not depend on how torch split the work.
            angles = torch.outer(positions.float(), torch.tensor(self.frequencies)).double()
            part[:, :, :pairs] = torch.stack([angles.cos(), angles.sin()], 1) * self.amplitude
        return table.flatten(1).to(device)

    def query_scales(self, max_len: int, device: torch.device) -> Tensor | None:
        if self.query_growth is None:
            return None
        beta, span = self.query_growth
        return (1 + beta * (torch.arange(max_len + MAX_TREE_ROWS + 1) // span).double().log1p()).float().to(device)
