"""What an EAGLE-3 head is made of, whichever files it came from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from draftwood.drafts.eagle3.token_map import TokenMap
from draftwood.drafts.files.card import DraftCard
from draftwood.drafts.files.weights_file import Shapes, check_tokens, check_weights
from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    hidden_size: int
    target_hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    vocab_size: int  # the target's
    aux_layers: tuple[int, ...]  # the target's layers whose inputs `fc` reads, in order
    rope_parameters: dict[str, Any]  # as in transformers
    max_positions: int  # the context that it was trained on
    norm_before_residual: bool = False  # the residual stream starts from the normed feature
    norm_output: bool = False  # the next depth's feature is taken after the last norm
    input_norm: Literal["joint", "each"] | None = None  # before `fc`: over all the auxiliary states, or over each
    qk_norm: bool = False  # over each head, as in Qwen3

    def rope(self, name: str) -> Rope:
        from transformers import Qwen3Config  # its RoPE is Llama's, whose config takes a second longer to import

        settings: dict[str, Any] = {"rope_parameters": dict(self.rope_parameters), "max_position_embeddings": 2048}
        return Rope.of(Qwen3Config(head_dim=self.head_dim, **settings), name)

    def shapes(self) -> Shapes:
        """The shape of each weight, except the embedding and the output layer, which a head may borrow."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        inputs = (len(self.aux_layers) or 3) * self.target_hidden_size
        return {
            "fc": (hidden, inputs),
            "q_proj": (queries, 2 * hidden),  # the embedding's columns, then the feature's
            "k_proj": (keys, 2 * hidden),
            "v_proj": (keys, 2 * hidden),
            "o_proj": (hidden, queries),
            "gate_proj": (inner, hidden),
            "up_proj": (inner, hidden),
            "down_proj": (hidden, inner),
            **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm", "norm"), (hidden,)),
            **dict.fromkeys(("input_norm",) if self.input_norm else (), (inputs,)),
            **dict.fromkeys(("q_norm", "k_norm") if self.qk_norm else (), (self.head_dim,)),
        }


@dataclass(frozen=True, kw_only=True)
class Eagle3Checkpoint:
    name: str  # for messages
    config: Eagle3Config
    weights: dict[str, Tensor]  # those of `config.shapes()`; `embed_tokens` and `lm_head` unless it borrows them
    vocabulary: Tensor  # int64 target ids: of `lm_head`'s rows, or without one, all tokens, the most frequent first
    label_temperature: float = 1.0  # its softmax imitates the target's at this temperature
    card: DraftCard = field(default_factory=dict)
    token_map: TokenMap | None = None  # a grafted head's, in place of the target's own tables
    other_aux_layers: tuple[int, ...] = ()  # what its files may mean instead of `config.aux_layers`

    def __post_init__(self) -> None:
        config, ids = self.config, self.vocabulary
        check_tokens(self.name, "the vocabulary", ids, config.vocab_size)
        rows = {"embed_tokens": config.vocab_size, "lm_head": len(ids)}
        tables: Shapes = {name: (count, config.hidden_size) for name, count in rows.items()}
        check_weights(self.name, self.weights, config.shapes(), tables)
        if config.heads % config.kv_heads:
            raise UserError(f"the draft {self.name} cannot share {config.kv_heads} KV heads among {config.heads} heads")
        if self.token_map and not self.token_map.fits(config.hidden_size, config.target_hidden_size, config.vocab_size):
            raise UserError(f"the token rows of the draft {self.name} do not fit its shape")

    def borrowed_tables(self, target: Checkpoint) -> tuple[Tensor, Tensor]:
        """The embedding and the output rows for every target id, where `weights` has none."""
        return self.token_map.tables(target) if self.token_map else (target.embedding(), target.output_weight())


def default_aux_layers(layers: int) -> tuple[int, ...]:
    """EAGLE-3's low, middle and high layers. A model too shallow for those gives its first, middle and last."""
    return (2, layers // 2, layers - 3) if layers > 6 else (0, layers // 2, layers - 1)


def numberings(stated: tuple[int, ...], layers: int) -> list[tuple[int, ...]]:
    """What the layers in `eagle_config` may mean, the likelier first.

    SpecForge and ModelOpt number them by their outputs, and start from 1 by default. Drafts for vLLM number them by
    their inputs, and mostly start from 2.
    """
    by_output, usual = tuple(layer + 1 for layer in stated), default_aux_layers(layers)
    if usual in (stated, by_output):
        return [usual]
    if max(stated) >= layers:  # no layer has that number, so it is the input of the last norm
        return [stated]
    if min(stated) < 0:  # the embedding's output
        return [by_output]
    return [stated, by_output] if stated[0] == 2 else [by_output, stated]


def new_config(shape: Architecture, rope_theta: float, max_positions: int) -> Eagle3Config:
    """One layer in the target's own shape, so that its keys fit the target's pages."""
    layer, mixer = next(iter(shape.attentions.items()))
    mlp = shape.blocks[layer].feed_forward
    return Eagle3Config(
        hidden_size=shape.hidden_size,
        target_hidden_size=shape.hidden_size,
        intermediate_size=mlp.intermediate_size,
        heads=mixer.heads,
        kv_heads=mixer.kv_heads,
        head_dim=mixer.head_dim,
        eps=shape.norm.eps,
        vocab_size=shape.vocab_size,
        aux_layers=default_aux_layers(shape.layers),
        rope_parameters={"rope_type": "default", "rope_theta": float(rope_theta)},
        max_positions=max_positions,
    )
