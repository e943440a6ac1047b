"""Replacing the draft of an engine that is serving. No output can change, since none depends on the draft."""

from dataclasses import replace

import torch

from draftwood.drafts.draft_model import ModelDrafter
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.head_drafter import HeadDrafter
from draftwood.drafts.loader import Draft, make_drafter, placed, with_lookup
from draftwood.spec.build import kv_cache_dtype
from draftwood.spec.engine import Engine

MODEL_DRAFTERS = (HeadDrafter.name, ModelDrafter.name)


@torch.inference_mode()
def install_draft(engine: Engine, draft: Draft, words: str, keep_prefixes: bool = False) -> None:
    """Call it between steps, with what `read_draft` gave on any thread. If it raises, the old draft stays.

    Cached prefixes hold the old draft's keys, which mislead another, so they are forgotten. `keep_prefixes` is for a
    head that was trained on from the old one. `words` describes the draft to users.
    """
    config, target = engine.config, engine.model
    old = [running for running in engine.drafter_set.drafters if running.name in MODEL_DRAFTERS]
    predecessor = getattr(old[0], "model", None) if old else None
    drafter = make_drafter(draft, config, target, predecessor)
    inherits = isinstance(drafter.model, Eagle3Model) and drafter.model.inherit_cache(predecessor)
    if not inherits:
        drafter.model.allocate(engine.info.kv_pages, kv_cache_dtype(config, engine.model.kernels))
    kept = [running for running in engine.drafter_set.drafters if running not in old]
    new = placed(drafter, config, target)
    for sequence in engine.scheduler.running:
        engine.drafter_set.each(old, lambda leaving, sequence: leaving.release(sequence), sequence)
    engine.runner.set_drafters([*kept, new])
    engine.caches[:] = [*target.caches, drafter.model.cache]
    generation = engine.info.prefix_generation + (0 if keep_prefixes and inherits else 1)
    engine.info = replace(engine.info, draft=with_lookup(words, config), prefix_generation=generation)
