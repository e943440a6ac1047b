"""Whole steps: the verify pass by rows and context, the same in transformers, and the engine's loop."""

import random
from typing import Any

import torch

from draftwood.evals.gpu.clock import wall_s
from draftwood.evals.gpu.random_model import Case
from draftwood.spec.engine import Engine
from draftwood.spec.runners.cuda_graph.buckets import batch_bucket
from draftwood.spec.runners.cuda_graph.build import dummy_inputs
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.scheduling.request import Request


def verify_s(graphed: GraphedModel, case: Case, repeats: int) -> float:
    """The forward pass, the logits of every row and a greedy draw from each, replayed from their graphs."""
    shape = dummy_inputs(graphed, case.trees(range(case.pages)), batch_bucket(case.sequences))

    def step() -> None:
        graphed.forward(shape, frozenset())
        graphed.accept(shape)

    return wall_s(step, graphed.model.kernels.device, repeats)


def transformers_s(settings: dict[str, Any], device: torch.device, cases: list[Case], repeats: int) -> list[float]:
    """The same rows as a chain, with its default attention and cache, as `generate` runs them."""
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

    with device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**settings), dtype=getattr(torch, settings["dtype"]))
    config = model.eval().config

    def time_case(sequences: int, rows: int, context: int) -> float:
        cache, tokens = DynamicCache(config=config), torch.zeros(sequences, rows, dtype=torch.int64, device=device)
        past = torch.zeros(sequences, config.num_key_value_heads, context, config.head_dim, device=device)
        for layer in range(config.num_hidden_layers):
            cache.update(past.to(model.dtype), past.to(model.dtype), layer)

        def step() -> None:
            model(tokens, past_key_values=cache).logits.argmax(-1)
            cache.crop(-rows)

        return wall_s(step, device, repeats)

    return [time_case(*case) for case in cases]


def engine_step_s(engine: Engine, sequences: int, context: int, steps: int) -> float:
    """The mean of the real loop, with its drafting and all the host's work."""
    rng = random.Random(0)
    for index in range(sequences):
        prompt = rng.choices(range(engine.info.vocab_size), k=context)
        engine.add(Request(id=str(index), prompt=prompt, max_tokens=engine.info.max_model_len))
    while engine.step().stats.decoding < sequences:
        pass
    seconds = wall_s(lambda: [engine.step() for _ in range(steps)], engine.model.kernels.device, repeats=1)
    for index in range(sequences):
        engine.abort(str(index))
    return seconds / steps
