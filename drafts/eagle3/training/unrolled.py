"""The EAGLE-3 head in plain torch, unrolled along the true text as it would draft along a tree's kept path."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from draftwood.drafts.eagle3.config import Eagle3Checkpoint
from draftwood.drafts.trainable import ChainFilter, Depth, TrainingBatch, Unrolled
from draftwood.spec.models.checkpoint import Checkpoint

# Not cuDNN's, which plans each new shape for half a second, and here every example has a shape of its own.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class UnrolledEagle3(Unrolled):
    """Its submodules have the names of `Eagle3Checkpoint.weights`."""

    fc: nn.Linear
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    input_layernorm: nn.RMSNorm
    hidden_norm: nn.RMSNorm
    post_attention_layernorm: nn.RMSNorm
    norm: nn.RMSNorm
    input_norm: nn.RMSNorm  # only some heads have these three
    q_norm: nn.RMSNorm
    k_norm: nn.RMSNorm

    def __init__(self, head: Eagle3Checkpoint, target: Checkpoint, device: torch.device, scale: Tensor | None) -> None:
        super().__init__()
        embedding, output = head.borrowed_tables(target)  # these have a row for each target id, and stay frozen
        if (own := head.weights.get("lm_head")) is not None:
            output = own.new_zeros(len(embedding), own.shape[1]).index_copy_(0, head.vocabulary, own)
        if scale is None or head.config.input_norm:
            scale = torch.ones(head.weights["fc"].shape[1])
        self.shape, self.feature_scale = head.config, scale.to(device)
        self.embedding, self.output = head.weights.get("embed_tokens", embedding).to(device), output.to(device)
        self.adapted_modules = [name for name in self.shape.shapes() if name.endswith("_proj")]
        self.grafted_modules = ["fc"]
        rope = head.config.rope(head.name)
        self.frequencies, self.rope_gain = torch.tensor(rope.frequencies, device=device), rope.amplitude
        for name, shape in head.config.shapes().items():
            weight = head.weights[name].to(device, torch.float32, copy=True)
            module = nn.RMSNorm(shape[0], head.config.eps) if len(shape) == 1 else nn.Linear(1, 1, bias=False)
            if isinstance(module, nn.Linear):
                module.out_features, module.in_features = shape
            # The target's channels differ in size a thousandfold, so `fc` trains on normalised ones.
            module.weight = nn.Parameter(weight / self.feature_scale if name == "fc" else weight)
            self.add_module(name, module)
        self.reader: nn.Parameter | None = None  # the state head; checkpoints store it under this name

    def add_state_head(self) -> None:
        shape = self.shape.target_hidden_size, self.shape.hidden_size
        self.reader = nn.Parameter(torch.eye(*shape, device=self.embedding.device) / 2)

    def weights(self) -> dict[str, Tensor]:
        weights = {name: getattr(self, name).weight.detach() for name in self.shape.shapes()}
        return {name: (w * self.feature_scale if name == "fc" else w).cpu() for name, w in weights.items()}

    def forward(self, batch: TrainingBatch, candidates: Tensor, depths: int, keep_chains: ChainFilter) -> list[Depth]:
        output = self.output[candidates].float()
        features = self.fc(self._normed_inputs(batch.features) * self.feature_scale).float()
        joined = self._join(batch.tokens, features)
        context = self._keys_and_values(joined, batch.positions)
        roots, hidden, joined = batch.roots, features[batch.roots], joined[batch.roots]
        own = context.new_zeros(0, len(roots), *context.shape[1:])  # [depth, chains, 2, kv heads, head_dim]
        results = []
        for depth in range(depths):
            positions = batch.positions[roots] + depth
            if depth:
                own = torch.cat([own, self._keys_and_values(joined, positions)[None]])
            queries = self.q_proj(joined).unflatten(1, (self.shape.heads, -1))
            queries = self._rotate(self.q_norm(queries.float()) if self.shape.qk_norm else queries, positions)
            hidden = joined[:, self.shape.hidden_size :] if self.shape.norm_before_residual else hidden
            hidden = hidden + self.o_proj(attend(queries, roots, context, own, batch.lengths))
            normed = self.post_attention_layernorm(hidden)
            hidden = hidden + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))
            normed = self.norm(hidden)
            rows = roots + depth
            results.append(Depth(rows, F.linear(normed, output).float(), self._state_error(hidden, rows, batch)))
            going = keep_chains(results[-1]) & (batch.left[roots] > depth)
            if depth + 1 == depths or not going.any():
                break
            roots, own, hidden = roots[going], own[:, going], (normed if self.shape.norm_output else hidden)[going]
            joined = self._join(batch.tokens[roots + depth + 1], hidden)
        return results

    def _state_error(self, hidden: Tensor, rows: Tensor, batch: TrainingBatch) -> Tensor | float:
        if self.reader is None or not torch.is_grad_enabled():
            return 0.0
        width, followed = self.shape.target_hidden_size, batch.left[rows] > 0  # a row's label comes from the next state
        states = batch.features[rows + followed, -width:] * self.feature_scale[-width:]
        guesses = F.linear(F.rms_norm(hidden, hidden.shape[1:]), self.reader).float()
        return (F.smooth_l1_loss(guesses, states, reduction="none").mean(1) * followed).mean()

    def _normed_inputs(self, states: Tensor) -> Tensor:
        if not self.shape.input_norm:
            return states
        width = self.shape.target_hidden_size if self.shape.input_norm == "each" else states.shape[1]
        return (
            F.rms_norm(states.unflatten(1, (-1, width)), [width], eps=self.shape.eps).flatten(1)
            * self.input_norm.weight
        )

    def _join(self, tokens: Tensor, features: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(self.embedding[tokens].float()), self.hidden_norm(features)], 1)

    def _keys_and_values(self, joined: Tensor, positions: Tensor) -> Tensor:
        keys, values = (layer(joined).unflatten(1, (self.shape.kv_heads, -1)) for layer in (self.k_proj, self.v_proj))
        keys = self.k_norm(keys.float()).to(values.dtype) if self.shape.qk_norm else keys
        return torch.stack([self._rotate(keys, positions), values], 1)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self.frequencies
        cos, sin, (a, b) = angles.cos() * self.rope_gain, angles.sin() * self.rope_gain, x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


@sdpa_kernel(ATTENTION_BACKENDS)
def attend(queries: Tensor, roots: Tensor, context: Tensor, own: Tensor, lengths: list[int]) -> Tensor:
    """A chain sees its example's true keys up to its root, and then only those that it made itself."""
    device, start, parts = queries.device, 0, []
    ends = torch.tensor(lengths, device=device).cumsum(0)
    chains = torch.searchsorted(roots, ends).diff(prepend=ends.new_zeros(1)).tolist()
    examples = zip(
        queries.split(chains), roots.split(chains), context.split(lengths), own.split(chains, 1), strict=True
    )
    for query, at, true, made in examples:
        if len(at):
            before = torch.arange(start, start + len(true), device=device) <= at[:, None]
            parts.append((_fused if query.is_cuda else _plain)(query, true, made, before).flatten(1))
        start += len(true)
    return torch.cat(parts)


def _fused(query: Tensor, true: Tensor, made: Tensor, before: Tensor) -> Tensor:
    seen = torch.cat([before, torch.eye(len(query), dtype=torch.bool, device=query.device).repeat(1, len(made))], 1)
    # The one fused CUDA kernel left that takes a mask needs a KV head for each query head.
    both = torch.cat([true, made.flatten(0, 1)]).repeat_interleave(query.shape[1] // true.shape[2], 2)
    keys, values = both.permute(1, 2, 0, 3)[:, None]
    return F.scaled_dot_product_attention(query.transpose(0, 1)[None], keys, values, seen)[0].transpose(0, 1)


def _plain(query: Tensor, true: Tensor, made: Tensor, before: Tensor) -> Tensor:
    """On a CPU this is quicker, since it scores no chain against the keys that the others made."""
    keys, values = true.permute(1, 2, 0, 3).contiguous()  # [kv heads, rows, head_dim]
    own_keys, own_values = made.permute(2, 3, 1, 0, 4)[:, :, None]  # [kv heads, 1, chains, depth, head_dim]
    query = query.transpose(0, 1).unflatten(0, (len(keys), -1)) * query.shape[2] ** -0.5
    scores = (query.flatten(1, 2) @ keys.mT).unflatten(1, query.shape[1:3]) + torch.where(before, 0, -torch.inf).to(
        keys
    )
    shares = torch.cat([scores, (query[..., None, :] * own_keys).sum(-1)], -1).softmax(-1)
    shares, own_shares = shares.split([len(true), len(made)], -1)
    mixed = (shares.flatten(1, 2) @ values).view_as(query) + (own_shares[..., None] * own_values).sum(-2)
    return mixed.flatten(0, 1).transpose(0, 1)
