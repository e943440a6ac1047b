"""A model's own layer for multi-token prediction (MTP), run as a head."""

import logging
from dataclasses import replace

from torch import Tensor

from draftwood.drafts.files.weights_file import weight_shapes
from draftwood.drafts.kind import DraftKind, Serving
from draftwood.drafts.vocabulary import Vocabulary, frequent_rows
from draftwood.spec.models.architecture import MtpConfig
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers.experts import ExpertsConfig
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.model import Model, Tokens
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import Block, KVCache, Pick, Sublayer

log = logging.getLogger(__name__)


def mtp_of(target: Checkpoint) -> MtpConfig | None:
    """transformers drops these weights, so a fine-tune that it saved has none."""
    mtp = target.architecture.mtp
    if not mtp or not target.base.has(mtp.fc.weight):
        return None
    if unread := _unread_weights(mtp, target.base):  # nobody asked for this draft, so the model is served without it
        log.warning("the MTP layer of %s is not used: its weight %s is not supported", target.name, min(unread))
        return None
    return mtp


def _unread_weights(mtp: MtpConfig, checkpoint: Checkpoint) -> list[str]:
    """Experts are stored in several ways, and so are a quantised weight's codes and scales."""
    known, own = weight_shapes(mtp), ("mtp.", f"model.layers.{checkpoint.architecture.layers}.")
    quantised = tuple(name.removesuffix("weight") for name in known if checkpoint.quantization.method)
    others = (*quantised, *([f"{mtp.feed_forward.module}."] if isinstance(mtp.feed_forward, ExpertsConfig) else []))
    unknown = (name for name in checkpoint.files if name.startswith(own) and name not in known)
    return [name for name in unknown if name.endswith("bias") or not name.startswith(others)]


class MtpModel(DraftModel):
    """Its features are hidden states after a last norm: the target's at first, and then its own."""

    key_shift, guesses_chains = 1, True
    cache: KVCache
    vocabulary: Vocabulary

    def __init__(self, config: MtpConfig, target: Model, max_len: int, quantize: str) -> None:
        self.kernels, self.embedding, shape = target.kernels, target.embedding, target.architecture
        self.aux_layers = (shape.layers,)
        self.feature_size = shape.hidden_size
        loader = WeightLoader(target.checkpoint.base, self.kernels, max_len, quantize)
        norms = shape.norm, config.token_norm, config.hidden_norm, config.norm
        self.target_norm, self.token_norm, self.feature_norm, self.last_norm = map(loader.norm, norms)
        self.fc = loader.linear(config.fc, fp32_output=True)
        self.mixer, self.feed_forward = config.mixer.load(loader), config.feed_forward.load(loader)
        self.spec = replace(self.mixer.spec, first_key=1)
        order = list(range(shape.vocab_size))  # tokenizers number their merges roughly by frequency
        rows = target.output_rows()
        self.vocabulary = Vocabulary(rows, order, frequent_rows(shape), self.last_norm, self.kernels, quantize)

    def page_bytes(self, kv_dtype: str) -> int:
        return self.kernels.page_bytes(self.spec.kv_heads, self.spec.head_dim, kv_dtype)

    def allocate(self, pages: int, kv_dtype: str = "auto") -> None:
        self.cache = self.kernels.kv_cache(1, pages, self.spec.kv_heads, self.spec.head_dim, kv_dtype)
        self.attention, mlp = self.cache.attention(0, self.spec), self.feed_forward
        mixer = Sublayer(self.mixer.qkv, self.attention, self.mixer.out)
        self.block = self.kernels.fuse([Block(mixer, Sublayer(mlp.project, None, mlp.out))])

    def inputs(self, features: Tensor, tokens: Tokens) -> Tensor:
        picks = Pick(self.embedding, tokens, self.token_norm), Pick(features, None, self.feature_norm)
        return self.fc(self.kernels.gather(*picks))

    def follow(self, states: list[Tensor], rows: list[int] | None, tokens: Tokens, batch: Batch) -> Tensor:
        features = self.kernels.gather(Pick(states[0], rows, self.target_norm)).float()
        self.attention.store(self.spec.keys_and_values(self.mixer.qkv(self.inputs(features, tokens))), batch)
        return features

    def guess(self, features: Tensor, tokens: Tokens, batch: Batch, depth: int) -> tuple[Tensor, Tensor]:
        x = self.inputs(features, tokens)
        self.block(x, x, batch)
        return self.kernels.rms_norm(x, self.last_norm).float(), self.vocabulary.linear(x)


class MtpKind(DraftKind[MtpConfig]):
    checkpoint_type = MtpConfig

    def inside(self, target: Checkpoint) -> tuple[MtpConfig, str] | None:
        return (mtp, "the model's own MTP layer") if (mtp := mtp_of(target)) else None

    def build(self, draft: MtpConfig, serving: Serving) -> MtpModel:
        return MtpModel(draft, serving.target, serving.max_len, serving.quantize)
