"""A block draft's layers, on any back end."""

import math
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from draftwood.drafts.block.checkpoint import BlockCheckpoint
from draftwood.drafts.block.convolution import Convolution
from draftwood.drafts.vocabulary import OwnVocabulary, Vocabulary, frequent_rows
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.model import Model, Tokens
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.verify_kernels.batch import Batch, upload
from draftwood.verify_kernels.interface import Block, KVCache, Norm, Pick, Sublayer


class BlockModel(DraftModel):
    """The context never passes through the layers: each makes its keys and values from the target's states."""

    cache: KVCache
    vocabulary: Vocabulary

    def __init__(self, draft: BlockCheckpoint, target: Model, max_len: int, quantize: str, most_trees: int = 1) -> None:
        self.draft, self.kernels, weights, shape = draft, target.kernels, draft.weights, draft.weights.architecture
        self.aux_layers, self.root_keys, hidden = draft.aux_layers, draft.block_size, shape.hidden_size
        self.max_depth = draft.block_size - draft.first_guess
        loader = WeightLoader(weights, self.kernels, max_len, quantize)
        # The columns of fc undo the target's outlier channels. Scaling the inputs instead lets both sides be rounded.
        fc = weights.tensor("fc.weight").float()
        scale = fc.square().mean(0).sqrt().clamp(min=1e-12)
        self.input_scale = scale.to(self.kernels.device)
        self.fc = self.kernels.linear(fc / scale, quantize=quantize, fp32_output=True)
        context_norm, mixers = replace(shape.norm, weight="hidden_norm.weight"), shape.attentions.values()
        self.context = loader.linear(*(part for mixer in mixers for part in (mixer.k, mixer.v)), norm=context_norm)
        self.convolutions = [[Convolution(each, loader) for each in layer] for layer in draft.convolutions]
        changes: dict[str, Any] = {"norm": None} if self.convolutions else {}  # those have the norms
        self.mixers = [replace(mixer, **changes).load(loader) for mixer in mixers]
        self.feed_forwards = [replace(cast(Any, mlp), **changes).load(loader) for _, mlp in shape.blocks]
        self.embedding = target.embedding
        if weights.has(f"{shape.embedding}.weight"):
            self.embedding = weights.embedding().to(self.kernels.device, self.kernels.dtype)
        self.embedding_scale = torch.full([hidden], draft.embedding_scale, device=self.kernels.device)
        self.vocabulary = self.output_rows(target, loader.norm(shape.norm), quantize)
        self.logits = torch.empty(most_trees * self.max_depth, len(self.vocabulary.tokens), device=self.kernels.device)
        if transition := draft.transition:
            self.predecessors = weights.tensor(transition.predecessors).to(self.kernels.device, self.kernels.dtype)
            self.successors = self.vocabulary.add_table(weights.tensor(transition.successors))
            if transition.gate:
                self.gate = loader.linear(transition.gate, norm=shape.norm, sensitive=True, fp32_output=True)
                self.gates = self.logits.new_empty(len(self.logits), transition.rank)
        self.draft = replace(draft, weights=replace(weights, tensors={}))  # the layers have their own copies

    def output_rows(self, target: Model, norm: Norm, quantize: str) -> Vocabulary:
        weights, tokens = self.draft.weights, self.draft.output_tokens.tolist()
        if weights.has("lm_head.weight"):
            return OwnVocabulary(weights.tensor("lm_head.weight"), tokens, norm, self.kernels, quantize)
        rows = target.output_rows()
        return Vocabulary(rows, tokens, frequent_rows(target.architecture), norm, self.kernels, quantize)

    def page_bytes(self, kv_dtype: str) -> int:
        return sum(self.kernels.page_bytes(m.spec.kv_heads, m.spec.head_dim, kv_dtype) for m in self.mixers)

    def allocate(self, pages: int, kv_dtype: str = "auto") -> None:
        spec = self.mixers[0].spec
        self.cache = self.kernels.kv_cache(len(self.mixers), pages, spec.kv_heads, spec.head_dim, kv_dtype)
        self.attentions = [self.cache.attention(layer, mixer.spec) for layer, mixer in enumerate(self.mixers)]
        self.sublayers = [
            (Sublayer(mixer.qkv, attention, mixer.out), Sublayer(mlp.project, None, mlp.out))
            for mixer, attention, mlp in zip(self.mixers, self.attentions, self.feed_forwards, strict=True)
        ]
        self.blocks = [] if self.convolutions else [self.kernels.fuse([Block(*own)]) for own in self.sublayers]

    def follow(self, states: list[Tensor], rows: list[int] | None, tokens: Tokens, batch: Batch) -> Tensor:
        features = self.fc(self.kernels.gather(*(Pick(state, rows) for state in states), scale=self.input_scale))
        for attention, own in zip(self.attentions, self.context(features).chunk(len(self.mixers), 1), strict=True):
            attention.store(own.contiguous(), batch)
        return self.no_features(len(features))

    def guess(self, features: Tensor, tokens: Tokens, batch: Batch, depth: int) -> tuple[Tensor, Tensor]:
        """The pass at the roots scores every depth. So a node's one feature is which of those roots it is under."""
        tokens = upload(tokens, self.kernels.device)
        if depth == 0:
            self.score(tokens, batch)
            features = torch.arange(len(tokens), dtype=torch.float32, device=tokens.device)[:, None]
        logits = self.logits.index_select(0, rows := features[:, 0].long() * self.max_depth + depth)
        if transition := self.draft.transition:
            codes = self.kernels.gather(Pick(self.predecessors, tokens))
            self.successors(codes * self.gates.index_select(0, rows) if transition.gate else codes, logits)
        return features, logits

    def score(self, roots: Tensor, batch: Batch) -> None:
        draft, tokens = self.draft, roots.new_full((len(roots), self.root_keys), self.draft.mask_token)
        tokens[:, 0] = roots
        x = self.kernels.gather(Pick(self.embedding, tokens.flatten()), scale=self.embedding_scale)
        layouts = {causal: batch.chains(self.root_keys, bidirectional=not causal) for causal in set(draft.causal)}
        for layer, is_causal in enumerate(draft.causal):
            if self.convolutions:
                for convolution, sublayer in zip(self.convolutions[layer], self.sublayers[layer], strict=True):
                    convolution.around(sublayer, x, layouts[is_causal])
            else:
                self.blocks[layer](x, x, layouts[is_causal])
        guessing = x.unflatten(0, tokens.shape)[:, draft.first_guess :].flatten(0, 1).contiguous()
        logits, cap = self.vocabulary.linear(guessing).mul_(draft.logit_scale), draft.logit_soft_cap
        logits = self.kernels.soft_cap(logits, cap) if cap else logits
        if draft.transition and draft.transition.top_k:
            least = logits.topk(min(draft.transition.top_k, logits.shape[1])).values[:, -1:]
            logits.masked_fill_(logits < least, -math.inf)
        if draft.transition and draft.transition.gate:
            self.gates[: len(logits)] = self.gate(guessing)
        self.logits[: len(logits)] = logits
