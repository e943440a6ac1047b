"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share. One definition serves every device and every kind of step."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import AttentionSpec, Block, Kernels, KVCache, Linear, Norm, Pick

Tokens = Tensor | list[int]


@dataclass
class Layer:
    qkv: Linear  # after a norm
    spec: AttentionSpec
    out: Linear
    gate_up: Linear  # after a norm
    down: Linear

    def on(self, cache: KVCache, index: int) -> Block:
        return Block(self.qkv, cache.attention(index, self.spec), self.out, self.gate_up, self.down)


class Model:
    """Loaded in two steps, because the KV cache is sized from the memory that the weights leave."""

    cache: KVCache

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, max_len: int, quantize: str = "none") -> None:
        self.checkpoint, self.kernels, self.quantize = checkpoint, kernels, quantize
        self.architecture = arch = checkpoint.architecture
        # Errors in attention's inputs and in the logits do the most harm, so those weights keep 8 bits.
        self.sensitive_quantize = "int8" if quantize == "int4" else quantize
        self.rope = arch.rope.table(max_len, kernels.device)
        embedding = checkpoint.tensor("model.embed_tokens.weight", arch.vocab_size, arch.hidden_size)
        self.embedding = embedding.to(kernels.device, copy=True)
        self.layers = [self.load_layer(f"model.layers.{i}.", window) for i, window in enumerate(arch.windows)]
        self.lm_head = kernels.linear(
            checkpoint.output_weight(),
            norm=self.load_norm("model.norm", arch.hidden_size),
            quantize=self.sensitive_quantize,
            fp32_output=True,
        )

    def page_bytes(self, kv_dtype: str) -> int:
        arch = self.architecture
        return arch.layers * self.kernels.page_bytes(arch.kv_heads, arch.head_dim, kv_dtype)

    def allocate(self, pages: int, kv_dtype: str = "auto") -> None:
        arch = self.architecture
        self.cache = self.kernels.kv_cache(arch.layers, pages, arch.kv_heads, arch.head_dim, kv_dtype)
        self.stack = self.kernels.fuse([layer.on(self.cache, i) for i, layer in enumerate(self.layers)])

    def __call__(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int] = ()
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The last hidden state, for `lm_head`, and the inputs of the tapped layers. Each is [rows, hidden]."""
        x = self.embed(tokens)
        return x, self.stack(x, x, batch, aux_layers)

    def embed(self, tokens: Tokens) -> Tensor:
        return self.kernels.gather(Pick(self.embedding, tokens))

    def load_norm(self, name: str, width: int) -> Norm:
        weight = self.checkpoint.tensor(f"{name}.weight", width)
        return Norm(weight.to(self.kernels.device, torch.float32, copy=True), self.architecture.eps)

    def load_linear(
        self, outputs: dict[str, int], inputs: int, quantize: str, norm: Norm | None = None, gated: bool = False
    ) -> Linear:
        """Several of the checkpoint's projections, stacked."""
        read, has_bias = self.checkpoint.tensor, self.checkpoint.has(f"{next(iter(outputs))}.bias")
        weight = torch.cat([read(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        bias = torch.cat([read(f"{name}.bias", size) for name, size in outputs.items()]) if has_bias else None
        return self.kernels.linear(weight, bias, norm=norm, gated=gated, quantize=quantize)

    def load_layer(self, prefix: str, window: int | None) -> Layer:
        arch, attn, mlp = self.architecture, f"{prefix}self_attn.", f"{prefix}mlp."
        hidden, inner = arch.hidden_size, arch.intermediate_size
        q_size, kv_size = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        q_norm, k_norm = (
            self.load_norm(attn + name, arch.head_dim) if self.checkpoint.has(f"{attn}{name}.weight") else None
            for name in ("q_norm", "k_norm")
        )
        return Layer(
            qkv=self.load_linear(
                {f"{attn}q_proj": q_size, f"{attn}k_proj": kv_size, f"{attn}v_proj": kv_size},
                hidden,
                self.sensitive_quantize,
                self.load_norm(f"{prefix}input_layernorm", hidden),
            ),
            spec=AttentionSpec(arch.heads, arch.kv_heads, arch.head_dim, self.rope, window, 0, q_norm, k_norm),
            out=self.load_linear({f"{attn}o_proj": hidden}, q_size, self.quantize),
            gate_up=self.load_linear(
                {f"{mlp}gate_proj": inner, f"{mlp}up_proj": inner},
                hidden,
                self.quantize,
                self.load_norm(f"{prefix}post_attention_layernorm", hidden),
                gated=True,
            ),
            down=self.load_linear({f"{mlp}down_proj": hidden}, inner, self.quantize),
        )
