"""A decoder of any family. One definition serves every device and every kind of step."""

import logging
from collections.abc import Collection

from torch import Tensor

from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers import Layer
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import Block, Kernels, KVCache, Pick, Sublayer

progress = logging.getLogger("draftwood.progress")

Tokens = Tensor | list[int]


class Model:
    """Loaded in two steps, because the KV cache is sized from the memory that the weights leave."""

    cache: KVCache

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, max_len: int, quantize: str = "none") -> None:
        self.checkpoint, self.kernels, self.architecture = checkpoint, kernels, checkpoint.architecture
        progress.info("loading the weights of %s", checkpoint.name)
        loader = WeightLoader(checkpoint, kernels, max_len, quantize)
        # The largest tensors come first, while there is the most room to read them.
        self.lm_head = kernels.linear(
            checkpoint.output_weight(),
            norm=loader.norm(self.architecture.norm),
            quantize=loader.sensitive_quantize,
            fp32_output=True,
        )
        self.embedding = checkpoint.embedding().to(kernels.device, copy=True)
        self.layers = [(mixer.load(loader), mlp.load(loader)) for mixer, mlp in self.architecture.blocks]

    def page_bytes(self, kv_dtype: str) -> int:
        return len(self.layers) * self.kernels.page_bytes(*self.architecture.kv_shape, kv_dtype)

    def allocate(self, pages: int, kv_dtype: str = "auto") -> None:
        self.cache = self.kernels.kv_cache(len(self.layers), pages, *self.architecture.kv_shape, kv_dtype)
        blocks = [Block(self.bind(mixer, i), self.bind(mlp, i)) for i, (mixer, mlp) in enumerate(self.layers)]
        self.stack = self.kernels.fuse(blocks)

    def bind(self, layer: Layer, index: int) -> Sublayer:
        return layer.bind(self.cache, index)

    def __call__(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int] = ()
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The last hidden state, for `lm_head`, and the inputs of `aux_layers`. Each is [rows, hidden]."""
        x = self.embed(tokens)
        return x, self.stack(x, x, batch, aux_layers)

    def embed(self, tokens: Tokens) -> Tensor:
        return self.kernels.gather(Pick(self.embedding, tokens))
