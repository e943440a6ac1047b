"""From a model's name to a warm engine with its drafters."""

import torch

from draftwood.drafts.files.card import shipped_draft
from draftwood.drafts.loader import build_draft, draft_inside, read_draft
from draftwood.drafts.model_free.grammar import GrammarDrafter
from draftwood.drafts.model_free.lookup import LookupDrafter
from draftwood.drafts.model_free.memory import MemoryDrafter
from draftwood.drafts.model_free.ngram import PredictionDrafter
from draftwood.drafts.model_free.prior import load_prior
from draftwood.drafts.swap import with_lookup
from draftwood.spec.build import assemble, context_length
from draftwood.spec.config import EngineConfig
from draftwood.spec.engine import Engine
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers.loader import caching_weights
from draftwood.spec.models.lora_modules import read_loras
from draftwood.spec.models.model import Model, load_model
from draftwood.spec.parallel.leader import LeaderModel
from draftwood.spec.parallel.pipeline import PipelineModel
from draftwood.verify_kernels.backends import load_kernels


@torch.inference_mode()
def build_engine(config: EngineConfig) -> Engine:
    checkpoint = Checkpoint.from_config(config)
    dtype = checkpoint.architecture.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    adapters, max_len = read_loras(config, checkpoint), context_length(config, checkpoint)
    if config.tensor_parallel_size > 1:
        model: Model = LeaderModel(config, checkpoint, dtype, max_len)
    elif config.pipeline_parallel_size > 1:
        model = PipelineModel(config, checkpoint, dtype, max_len)
    else:
        kernels = load_kernels(config.backend, config.device, dtype, config.threads)
        with caching_weights(kernels):
            model = load_model(checkpoint, kernels, max_len, config.quantize)
    if adapters:
        model.add_loras(adapters)
    del adapters  # the layers have their own copies, and the KV pool is sized from what is free
    return attach_drafters(config, model)


def lookup_drafter(target: Model) -> LookupDrafter:
    return LookupDrafter(load_prior(target.checkpoint.tokenizer_snapshot, target.architecture.vocab_size))


def attach_drafters(config: EngineConfig, target: Model) -> Engine:
    if config.draft == "off":
        return assemble(config, target, [], "off")
    memory = [MemoryDrafter(config.lookup_memory)] if config.lookup_memory else []
    drafters = [GrammarDrafter(), PredictionDrafter(), lookup_drafter(target), *memory]
    source = shipped_draft(target.checkpoint) if config.draft == "auto" else config.draft
    if source and source != "lookup":
        draft = build_draft(read_draft(source, target.checkpoint), config, target)
        words = "the shipped head for this model" if config.draft == "auto" else f"the {draft.name} {source}"
    elif not source and (inside := draft_inside(target.checkpoint)):
        draft, words = build_draft(inside[0], config, target), inside[1]
    else:
        why = "" if source else " (no draft ships for this model; `draftwood distill` makes one)"
        return assemble(config, target, drafters, f"lookup{why}")
    return assemble(config, target, drafters if config.lookup else [], with_lookup(words, config), draft)
