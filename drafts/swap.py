"""Replacing the draft of an engine that is serving. No output can change, since none depends on the draft."""

from dataclasses import replace
from typing import Any

import torch

from draftwood.drafts.loader import build_draft
from draftwood.spec.build import kv_cache_dtype
from draftwood.spec.config import EngineConfig
from draftwood.spec.engine import Engine


def with_lookup(words: str, config: EngineConfig) -> str:
    return f"{words}, with lookup" if config.lookup and config.draft != "off" else words


@torch.inference_mode()
def install_draft(engine: Engine, draft: Any, words: str, keep_prefixes: bool = False) -> None:
    """Call it between steps, with what `read_draft` gave on any thread. If it raises, the old draft stays.

    Cached prefixes hold the old draft's keys, which mislead another, so they are forgotten. `keep_prefixes` is for a
    head that was trained on from the old one. `words` describes the draft to users.
    """
    config, old = engine.config, engine.draft
    new = build_draft(draft, config, engine.model, old)
    if not (inherits := new.inherit_cache(old)):
        new.allocate(engine.info.kv_pages, kv_cache_dtype(config, engine.model))
    leaving = [drafter for drafter in engine.drafter_set.drafters if old and drafter.name == old.name]
    for sequence in engine.scheduler.running:  # so that the cache is up to date
        engine.drafter_set.each(leaving, lambda drafter, sequence: drafter.release(sequence), sequence)
    engine.runner.set_draft(new)
    engine.draft = new
    generation = engine.info.prefix_generation + (0 if keep_prefixes and inherits else 1)
    engine.info = replace(engine.info, draft=with_lookup(words, config), prefix_generation=generation)
