"""Build every variant of every kernel, by stepping models of about the 8B shape on a GPU that is not there."""

import torch

from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.evals.gpu.random_model import LLAMA_8B, Case, RandomCheckpoint, random_head, random_lora
from draftwood.spec.models.model import load_model
from draftwood.spec.runners.cuda_graph.build import compile_penalties, dummy_inputs
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers
from draftwood.spec.runners.cuda_graph.tree_builder import DeviceTreeBuilder
from draftwood.verify_kernels.triton.backend import TritonKernels
from draftwood.verify_kernels.triton.offline import OfflineDevice

LLAMA, NO_ROPE = {"model_type": "llama"}, {"model_type": "smollm3", "no_rope_layers": [0]}
NORMED = {"model_type": "qwen3", "attention_bias": True}  # norms on q and k, and biases
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
HYBRID = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
SINKS = {"model_type": "gpt_oss", "head_dim": 64, "num_attention_heads": 64, "max_position_embeddings": 131072}
WIDE_HEADS = {"model_type": "gemma4_text", "num_attention_heads": 16, "hidden_size_per_layer_input": 0}  # of 512
WIDE_HEADS |= {"layer_types": ["full_attention"]}
SETTINGS = (  # weights, KV cache and family
    ("none", "auto", LLAMA),
    ("none", "fp8", NORMED),
    ("fp8", "auto", NO_ROPE),
    ("int8", "fp8", NORMED),
    ("int4", "auto", SINKS | EXPERTS),
    ("none", "auto", HYBRID | EXPERTS),
    ("int8", "auto", WIDE_HEADS),
)
CASES = (Case(1, 1, 512), Case(1, 64, 512), Case(1, 512, 0))  # one for each size of tile
MAX_LEN = 1024


def build_variants(gpu: OfflineDevice, dtype: torch.dtype) -> None:
    step_models(TritonKernels("meta", dtype, gpu))


@torch.inference_mode()
def step_models(kernels: TritonKernels) -> None:
    """Meta tensors have no values, so this also fails if a pass tries to read one."""
    for quantize, kv_dtype, family in SETTINGS:
        settings = LLAMA_8B | {"num_hidden_layers": 1, "dtype": kernels.dtype} | family
        checkpoint = RandomCheckpoint.shaped(settings, kernels.device)
        model = load_model(checkpoint, kernels, MAX_LEN, quantize)
        if family is NORMED and quantize != "none":
            model.add_loras([random_lora(1, checkpoint.architecture, 16, kernels.device)])
        head = Eagle3Model(random_head(checkpoint, kernels.device), model, MAX_LEN, "none")
        for part in (model, head):
            part.allocate(MAX_LEN, kv_dtype)
        inputs = InputBuffers(kernels.device, 1, 512, MAX_LEN)
        graphed = GraphedModel(model, inputs, DeviceTreeBuilder(head, inputs, 4))
        for case in CASES:
            shape = dummy_inputs(graphed, case.trees(range(case.pages)), batch_size=1)
            graphed.pick(shape)
            graphed.forward(shape, frozenset(head.aux_layers))
            graphed.accept(shape._replace(ranks=case.rows == 1))
            graphed.follow(shape)
        graphed.draft(batch_size=1, depth=2)
    compile_penalties(graphed)
