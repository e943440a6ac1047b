"""Build every variant of every kernel, by stepping a model of the 8B shape on a card that is not there."""

from dataclasses import replace

import torch

from draftwood.drafts.head import HeadDrafter
from draftwood.drafts.on_device import DeviceHead
from draftwood.evals.gpu.random_model import LLAMA_8B, Case, RandomCheckpoint, random_head
from draftwood.spec.graphs.adjustments import penalized
from draftwood.spec.graphs.assembly import stage_rehearsal
from draftwood.spec.graphs.growth import Growth
from draftwood.spec.graphs.passes import Passes
from draftwood.spec.graphs.stage import Stage
from draftwood.spec.model import Model
from draftwood.verify_kernels.triton.backend import TritonKernels
from draftwood.verify_kernels.triton.offline import AbsentCard

# Weights, KV cache, and whether the model has biases and q and k norms.
SETTINGS = (
    ("none", "auto", False),
    ("none", "fp8", True),
    ("fp8", "auto", False),
    ("int8", "fp8", True),
    ("int4", "auto", False),
)
CASES = (Case(1, 1, 512), Case(1, 64, 512), Case(1, 512, 0))  # one for each size of tile
MAX_LEN = 1024


@torch.inference_mode()
def build_variants(card: AbsentCard, dtype: torch.dtype) -> None:
    """Meta tensors have no values, so this also fails if a pass tries to read one."""
    kernels = TritonKernels("meta", dtype, card)
    checkpoint = RandomCheckpoint.shaped(LLAMA_8B | {"num_hidden_layers": 1, "dtype": dtype}, kernels.device)
    for quantize, kv_dtype, extras in SETTINGS:
        model = Model(replace(checkpoint, extras=extras), kernels, MAX_LEN, quantize)
        head = HeadDrafter(random_head(checkpoint, kernels.device), model, MAX_LEN, 4, "none")
        for part in (model, head.model):
            part.allocate(MAX_LEN, kv_dtype)
        stage = Stage(kernels.device, 1, 512, MAX_LEN)
        passes = Passes(model, stage, Growth(DeviceHead(head, model), stage, 4))
        for case in CASES:
            shape = stage_rehearsal(passes, case.trees(range(case.pages)), seats=1)
            passes.pick(shape)
            passes.forward(shape, frozenset(head.taps))
            passes.accept(shape)
            passes.follow(shape)
        passes.draft(seats=1, depth=2)
    penalized(card, passes.logits(1), [], stage)
