"""The EAGLE-3 head as a drafter.

The head's entry for (feature t, token t + 1) is kept at key t + 1 of the sequence's own pages, and is written from the
target's true features, whether or not it is drafting. So prefix sharing, preemption and pauses in speculation need no
care here.
"""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from draftwood.drafts.eagle3.checkpoint import Eagle3Checkpoint
from draftwood.drafts.eagle3.vocabulary import OwnVocabulary, Vocabulary, frequent_rows
from draftwood.drafts.scratch import Scratch, considered, make_proposals
from draftwood.spec.models.model import Model, Tokens
from draftwood.spec.models.rope import Rope
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Proposal
from draftwood.spec.speculation.tree import Node
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.interface import AttentionSpec, Block, Norm, Pick

MOST_UNWRITTEN_ROWS = 128


class Eagle3Model:
    """One decoder layer that turns a feature and the next token into the next feature."""

    def __init__(self, head: Eagle3Checkpoint, target: Model, max_len: int, quantize: str) -> None:
        from transformers import LlamaConfig

        self.config, self.kernels = config, kernels = head.config, target.kernels
        w = {name: weight.float() for name, weight in head.weights.items() if name not in ("embed_tokens", "lm_head")}
        norms = {name: Norm(weight.to(kernels.device), config.eps) for name, weight in w.items() if weight.ndim == 1}
        self.token_norm, self.feature_norm, self.last_norm = (
            norms[n] for n in ("input_layernorm", "hidden_norm", "norm")
        )
        own_embedding = head.weights.get("embed_tokens")
        self.embedding = target.embedding if own_embedding is None else own_embedding.to(kernels.device, kernels.dtype)
        # The columns of fc undo the target's outlier channels. Scaling the inputs instead lets both sides be rounded.
        scale = w["fc"].square().mean(0).sqrt().clamp(min=1e-12)
        self.input_scale = scale.to(kernels.device)
        self.fc = kernels.linear(w["fc"] / scale, quantize=quantize, fp32_output=True)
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
            self.vocabulary: Vocabulary = OwnVocabulary(
                head.weights["lm_head"], order, self.last_norm, kernels, quantize
            )
        else:
            rows = target.embedding if target.architecture.tied else target.checkpoint.output_weight()
            self.vocabulary = Vocabulary(
                rows, order, frequent_rows(target.architecture), self.last_norm, kernels, quantize
            )
        shape = LlamaConfig(head_dim=config.head_dim, rope_parameters=dict(config.rope_parameters))
        rope = Rope.of(shape, head.name).table(max_len, kernels.device)
        # It never learned distances past its training context, so it looks no further back.
        self.window = window = max(config.max_positions, 128)
        self.spec = AttentionSpec(config.heads, config.kv_heads, config.head_dim, rope, window, first_key=1)

    def page_bytes(self, kv_dtype: str) -> int:
        return self.kernels.page_bytes(self.spec.kv_heads, self.spec.head_dim, kv_dtype)

    def allocate(self, pages: int, kv_dtype: str = "auto") -> None:
        self.cache = self.kernels.kv_cache(1, pages, self.spec.kv_heads, self.spec.head_dim, kv_dtype)
        self.attention = self.cache.attention(0, self.spec)
        # Once the start of the text is out of sight, the far half of the window only makes its guesses worse.
        near = self.cache.attention(0, replace(self.spec, window=self.window // 2))
        self.block, self.near_block = (
            self.kernels.fuse([Block(self.qkv, attention, self.out, self.gate_up, self.down)])
            for attention in (self.attention, near)
        )

    def features(self, states: list[Tensor], rows: list[int] | None = None) -> Tensor:
        """Those rows of the tapped states -> [rows, hidden]"""
        return self.fc(self.kernels.gather(*(Pick(state, rows) for state in states), scale=self.input_scale))

    def inputs(self, features: Tensor, tokens: Tokens) -> Tensor:
        return self.kernels.gather(
            Pick(self.embedding, tokens, self.token_norm), Pick(features, None, self.feature_norm)
        )

    def remember(self, features: Tensor, tokens: Tokens, batch: Batch) -> None:
        self.attention.store(self.kv(self.inputs(features, tokens)), batch)

    def __call__(self, features: Tensor, tokens: Tokens, batch: Batch, near: bool = False) -> tuple[Tensor, Tensor]:
        """The next features, and logits over `vocabulary.tokens`. May overwrite `features`."""
        x = self.kernels.rms_norm(features, self.feature_norm).float() if self.config.norm_before_residual else features
        (self.near_block if near else self.block)(self.inputs(features, tokens), x, batch)
        logits = self.vocabulary.linear(x)
        return (self.kernels.rms_norm(x, self.last_norm).float() if self.config.norm_output else x), logits


class Eagle3Drafter:
    name = "head"
    costly = True

    def __init__(self, head: Eagle3Checkpoint, target: Model, max_len: int, width: int, quantize: str) -> None:
        self.model, self.kernels, self.width = Eagle3Model(head, target, max_len, quantize), target.kernels, width
        self.aux_layers = head.config.aux_layers
        self.positions: dict[Sequence, int] = {}  # of the last token that each has drawn
        self.written = torch.empty(0)  # the features of the last write, which covered every decoding sequence
        self.latest: dict[Sequence, int] = {}  # the row in those of the token before that one
        self.unwritten: list[tuple[list[Commit], list[Tensor]]] = []  # steps, each with its tapped states
        self.unwritten_rows = 0
        self.included: dict[Sequence, int] = {}  # how many of its tokens the vocabulary has seen
        self.scratch = Scratch()
        self.features = torch.empty(0)  # that the last pass gave
        self.row_of: dict[Node, int] = {}  # in those

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        """Entries are written before the next guess, so a head that is not being asked costs next to nothing."""
        self.scratch.clear()
        self.row_of.clear()
        for sequence, start, rows in commits:
            self.positions[sequence] = start + len(rows)
        self.unwritten.append((commits, [states[layer] for layer in self.aux_layers]))
        self.unwritten_rows += states[self.aux_layers[0]].shape[0]
        if self.unwritten_rows >= MOST_UNWRITTEN_ROWS:
            self.write()

    def write(self) -> None:
        steps, self.unwritten, self.unwritten_rows, offset = self.unwritten, [], 0, 0
        kept: dict[Sequence, dict[int, int]] = {}  # the row of each position
        for commits, states in steps:
            for sequence, start, rows in commits:
                # A token has no entry until the one after it is known.
                positions = range(start + 1, min(start + 1 + len(rows), len(sequence.tokens)))
                kept.setdefault(sequence, {}).update(zip(positions, (offset + row for row in rows), strict=False))
            offset += states[0].shape[0]
        if not (kept := {sequence: rows for sequence, rows in kept.items() if rows}):
            return
        tapped = [
            torch.cat(layer) if len(layer) > 1 else layer[0] for layer in zip(*(step[1] for step in steps), strict=True)
        ]
        self.written = self.model.features(tapped, [row for rows in kept.values() for row in rows.values()])
        self.latest = {s: end - 1 for s, end in zip(kept, accumulate(map(len, kept.values())), strict=True)}
        tokens = [sequence.tokens[position] for sequence, rows in kept.items() for position in rows]
        chains = [Rows(sequence.pages, list(rows), [1] * len(rows)) for sequence, rows in kept.items()]
        self.model.remember(self.written, tokens, Batch.of(chains, self.kernels.device))

    def release(self, sequence: Sequence) -> None:
        self.write()  # while its pages are still its own
        for known in (self.positions, self.latest, self.included):
            known.pop(sequence, None)

    def can_expand(self, node: Node) -> bool:
        if node.parent:
            return self.scratch.has_room(node, self.width)
        return self.positions.get(node.tree.sequence) == node.tree.position

    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        if parents := [self.row_of[node.parent] for node in nodes if node.parent]:
            features = self.kernels.gather(Pick(self.features, parents))
        else:
            self.write()
            sequences = [node.tree.sequence for node in nodes]
            features = self.kernels.gather(Pick(self.written, [self.latest[sequence] for sequence in sequences]))
            self.model.vocabulary.include(t for s in sequences for t in s.tokens[self.included.get(s, 0) :])
            self.included |= {sequence: len(sequence.tokens) for sequence in sequences}
        batch = Batch.of(self.scratch.place(nodes), self.kernels.device)
        near = 2 * sum(node.tree.position > self.model.window for node in nodes) > len(nodes)  # one window a pass
        self.features, logits = self.model(features, [node.token for node in nodes], batch, near)
        self.row_of = {node: row for row, node in enumerate(nodes)}
        ranking, tokens = self.kernels.rank(logits, considered(nodes)), self.model.vocabulary.tokens
        ranking = ranking._replace(tokens=[[tokens[row] for row in rows] for rows in ranking.tokens])
        return make_proposals(nodes, ranking)
