"""The EAGLE-3 head's one layer, on any back end."""

from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor

from draftwood.drafts.eagle3.aux_layers import better_layers
from draftwood.drafts.eagle3.checkpoint import Eagle3Checkpoint
from draftwood.drafts.eagle3.token_map import Tables, TokenMap
from draftwood.drafts.vocabulary import OwnVocabulary, Vocabulary, frequent_rows
from draftwood.spec.models.model import Model, Tokens
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import AttentionSpec, Block, KVCache, Norm, Pick, Sublayer


class Eagle3Model(DraftModel):
    """One decoder layer that turns a feature and the next token into the next feature."""

    key_shift, guesses_chains = 1, True
    cache: KVCache
    vocabulary: Vocabulary
    token_map: TokenMap | None
    mapped_tables: Tables | None

    def __init__(
        self, head: Eagle3Checkpoint, target: Model, max_len: int, quantize: str, predecessor: DraftModel | None = None
    ) -> None:
        self.config, self.kernels = config, kernels = head.config, target.kernels
        self.aux_layers, self.feature_size = config.aux_layers, config.hidden_size
        w = {name: weight.float() for name, weight in head.weights.items() if name not in ("embed_tokens", "lm_head")}
        norms = {name: Norm(weight.to(kernels.device), config.eps) for name, weight in w.items() if weight.ndim == 1}
        self.token_norm, self.feature_norm, self.last_norm = (
            norms[n] for n in ("input_layernorm", "hidden_norm", "norm")
        )
        self.token_map, self.mapped_tables = head.token_map, self.map_tokens(head, target, quantize, predecessor)
        mapped, output_rows = self.mapped_tables or (None, target.output_rows())
        own_embedding = head.weights.get("embed_tokens", mapped)
        self.embedding = target.embedding if own_embedding is None else own_embedding.to(kernels.device, kernels.dtype)
        # The columns of fc undo the target's outlier channels. Scaling the inputs instead lets both sides be rounded.
        scale = w["fc"].square().mean(0).sqrt().clamp(min=1e-12)
        self.input_scale: Tensor | None = scale.to(kernels.device)
        input_norm: Norm | None = None
        self.state_norms: list[Norm | None] = [None] * len(config.aux_layers)
        if config.input_norm:
            self.input_scale, joint = None, Norm((w["input_norm"] * scale).to(kernels.device), config.eps)
            if config.input_norm == "each":
                self.state_norms = [joint._replace(weight=part) for part in joint.weight.chunk(len(self.aux_layers))]
            else:
                input_norm = joint
        self.fc = kernels.linear(w["fc"] / scale, norm=input_norm, quantize=quantize, fp32_output=True)
        self.qkv = kernels.linear(torch.cat([w["q_proj"], w["k_proj"], w["v_proj"]]), quantize=quantize)
        self.kv = kernels.linear(torch.cat([w["k_proj"], w["v_proj"]]), quantize=quantize)
        self.out = kernels.linear(w["o_proj"], quantize=quantize)
        self.gate_up = kernels.linear(
            torch.cat([w["gate_proj"], w["up_proj"]]),
            norm=norms["post_attention_layernorm"],
            gated=True,
            quantize=quantize,
        )
        self.down = kernels.linear(w["down_proj"], quantize=quantize)
        order = head.vocabulary.tolist()
        if "lm_head" in head.weights:
            self.vocabulary = OwnVocabulary(head.weights["lm_head"], order, self.last_norm, kernels, quantize)
        else:
            self.vocabulary = Vocabulary(
                output_rows, order, frequent_rows(target.architecture), self.last_norm, kernels, quantize
            )
        rope = config.rope(head.name).table(max_len, kernels.device)
        # It never learned distances past its training context, so it looks no further back. And once the start of
        # the text is out of sight, the far half of that window only makes its guesses worse.
        window = max(config.max_positions, 128)
        self.spec = AttentionSpec(
            *(config.heads, config.kv_heads, config.head_dim, rope, window),
            first_key=1,
            late_window=window // 2,
            q_norm=norms.get("q_norm"),
            k_norm=norms.get("k_norm"),
        )
        if head.other_aux_layers:
            serving = predecessor and predecessor.aux_layers  # it comes first, for where no trial can run
            choices = sorted([config.aux_layers, head.other_aux_layers], key=lambda layers: layers != serving)
            self.aux_layers = better_layers(self, target, choices, max_len)
            self.config = replace(config, aux_layers=self.aux_layers)

    @staticmethod
    def map_tokens(
        head: Eagle3Checkpoint, target: Model, quantize: str, predecessor: DraftModel | None
    ) -> Tables | None:
        """This takes seconds, which a swap would take from every stream. So a head passes its tables on."""
        if head.token_map is None:
            return None
        if isinstance(predecessor, Eagle3Model) and head.token_map.equals(predecessor.token_map):
            return predecessor.mapped_tables
        return head.token_map.tables(target.checkpoint, target.kernels, quantize)

    def page_bytes(self, kv_dtype: str) -> int:
        return self.kernels.page_bytes(self.spec.kv_heads, self.spec.head_dim, kv_dtype)

    def allocate(self, pages: int, kv_dtype: str = "auto") -> None:
        self.bind(self.kernels.kv_cache(1, pages, self.spec.kv_heads, self.spec.head_dim, kv_dtype))

    def inherit_cache(self, other: DraftModel | None) -> bool:
        shape = attrgetter("spec.kv_heads", "spec.head_dim")
        if not isinstance(other, Eagle3Model) or shape(self) != shape(other):
            return False
        self.bind(other.cache)
        return True

    def bind(self, cache: KVCache) -> None:
        self.cache, self.attention = cache, cache.attention(0, self.spec)
        mixer, mlp = Sublayer(self.qkv, self.attention, self.out), Sublayer(self.gate_up, None, self.down)
        self.block = self.kernels.fuse([Block(mixer, mlp)])

    def features(self, states: list[Tensor], rows: list[int] | None = None) -> Tensor:
        picks = (Pick(state, rows, norm) for state, norm in zip(states, self.state_norms, strict=True))
        return self.fc(self.kernels.gather(*picks, scale=self.input_scale))

    def inputs(self, features: Tensor, tokens: Tokens) -> Tensor:
        return self.kernels.gather(
            Pick(self.embedding, tokens, self.token_norm), Pick(features, None, self.feature_norm)
        )

    def follow(self, states: list[Tensor], rows: list[int] | None, tokens: Tokens, batch: Batch) -> Tensor:
        features = self.features(states, rows)
        self.attention.store(self.kv(self.inputs(features, tokens)), batch)
        return features

    def guess(self, features: Tensor, tokens: Tokens, batch: Batch, depth: int) -> tuple[Tensor, Tensor]:
        x = self.kernels.rms_norm(features, self.feature_norm).float() if self.config.norm_before_residual else features
        self.block(self.inputs(features, tokens), x, batch)
        logits = self.vocabulary.linear(x)
        return (self.kernels.rms_norm(x, self.last_norm).float() if self.config.norm_output else x), logits
