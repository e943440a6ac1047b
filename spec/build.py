"""Putting an engine together around a loaded model: size the KV pool, time the steps, warm up."""

import logging
from collections.abc import Sequence

import torch

from draftwood.spec.config import GB, EngineConfig
from draftwood.spec.engine import Engine
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import Model
from draftwood.spec.parallel.graphs import LeaderGraphs
from draftwood.spec.parallel.leader import LeaderModel
from draftwood.spec.parallel.pipeline import PipelineModel
from draftwood.spec.parallel.pipeline_graphs import FirstStageGraphs, PipelineGraphRunner
from draftwood.spec.runners.base import Runner
from draftwood.spec.runners.cuda_graph.build import graph_runners
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.runners.eager import EagerRunner
from draftwood.spec.runners.timing import step_costs
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.spec.scheduling.pool_size import pool_sizes
from draftwood.spec.scheduling.request import ModelInfo, Request
from draftwood.spec.speculation.controller import Controller
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.spec.speculation.drafter import Drafter
from draftwood.spec.speculation.drafter_set import DrafterSet
from draftwood.verify_kernels.batch import PAGE_TOKENS

log, progress = logging.getLogger(__name__), logging.getLogger("draftwood.progress")


def context_length(config: EngineConfig, checkpoint: Checkpoint) -> int:
    most = checkpoint.architecture.max_positions
    if (config.max_model_len or 0) > most:
        raise UserError(f"max_model_len is {config.max_model_len}, but {checkpoint.name} has only {most} positions")
    return config.max_model_len or most


def kv_cache_dtype(config: EngineConfig, model: Model) -> str:
    quantized = config.kv_cache_dtype == "auto" and (config.quantize != "none" or model.checkpoint.has_blocks)
    return model.kernels.quickest_kv_dtype if quantized else config.kv_cache_dtype


@torch.inference_mode()
def assemble(
    config: EngineConfig, model: Model, drafters: Sequence[Drafter], words: str, draft: DraftModel | None = None
) -> Engine:
    """`drafters` are those that run no model. `words` describes them and the draft to users."""
    checkpoint, kv_dtype = model.checkpoint, kv_cache_dtype(config, model)
    max_len = context_length(config, checkpoint)
    page_bytes = model.page_bytes(kv_dtype) + (draft.page_bytes(kv_dtype) if draft else 0)
    pages, state_slots = pool_sizes(config, model.kernels.device, max_len, page_bytes, model.state_bytes)
    pages, state_slots = model.fit_pool(pages, kv_dtype, state_slots)
    if (fits := pages * PAGE_TOKENS - 1) < max_len:
        if config.max_model_len or pages < 2:
            needed_gb = max(pages_for(max_len + 1), 2) * page_bytes * (2 if model.state_bytes else 1) / GB
            raise UserError(f"a context of {max_len} tokens needs a KV pool of {needed_gb:.3g} GB; raise kv_cache_gb")
        log.warning("the KV pool limits the context to %d tokens; raise kv_cache_gb for all %d", fits, max_len)
        max_len = fits
    model.allocate(pages, kv_dtype, state_slots)
    if draft:
        draft.allocate(pages, kv_dtype)
    info = ModelInfo(
        vocab_size=checkpoint.architecture.vocab_size,
        max_model_len=max_len,
        eos_tokens=checkpoint.eos_tokens,
        sampling_defaults=checkpoint.sampling_defaults,
        kv_pages=pages,
        page_tokens=PAGE_TOKENS,
        backend=model.kernels.name,
        draft=words,
        loras=model.loras,
    )
    progress.info("timing steps and warming up")
    engine = Engine(config, info, make_runner(config, model, drafters, draft, max_len), draft)
    if max_len > 8:
        list(engine.run([Request(id="warm-up", prompt=[0] * 4, max_tokens=3, ignore_eos=True)]))
    return engine


def make_runner(
    config: EngineConfig, model: Model, drafters: Sequence[Drafter], draft: DraftModel | None, max_len: int
) -> Runner:
    if model.kernels.graphs and model.can_capture and not config.eager:
        if isinstance(model, PipelineModel):
            return PipelineGraphRunner(graph_runners(config, model, drafters, draft, max_len, FirstStageGraphs))
        graphed_model = LeaderGraphs if isinstance(model, LeaderModel) else GraphedModel
        return graph_runners(config, model, drafters, draft, max_len, graphed_model)[0]
    costs = step_costs(config, model, max(max_len, 16))
    return EagerRunner(model, Controller(DrafterSet(drafters), costs, config.tree_rows, config.tree_width), draft)
