"""The general path, for a decoder of no family of ours: transformers' own modules, with our attention and products.

torch's kernels do not sum a row in one order, so the distribution is the same with drafts, but the bits need not be.
"""

import copy
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from draftwood.spec.errors import UserError, one_line
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.lora import LoraSet
from draftwood.spec.models.layers.weights import Projection, RMSNorm
from draftwood.spec.models.model import LoraIds, Model, Tokens
from draftwood.spec.models.tensor_names import cannot_matter
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.codes import widened
from draftwood.verify_kernels.interface import AttentionSpec, Linear
from draftwood.verify_kernels.reference import ReferenceKernels

log = logging.getLogger("draftwood.progress")

PROBED_TOKENS = 12
ROUTERS = ("gate", "router")  # these choose experts, so they keep their precision


@dataclass(frozen=True, kw_only=True)
class GeneralArchitecture(Architecture):
    config: Any  # transformers'
    weight_count: int
    tensor_names: frozenset[str]
    renamings: tuple[Any, ...]  # transformers', from the names in older checkpoints
    prefix: str  # of the decoder's tensors, which some checkpoints leave out
    can_capture: bool
    specs: tuple[AttentionSpec, ...] = ()  # of each call to attention in a pass, once the model has run

    def renamed(self, name: str) -> str:
        for renaming in self.renamings if name not in self.tensor_names else ():
            name = renaming.rename_source_key(name)[0]
        whole = f"{self.prefix}.{name}"
        return whole if name not in self.tensor_names and whole in self.tensor_names else name

    @property
    def layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def is_recurrent(self) -> bool:
        return False

    @property
    def kv_layers(self) -> dict[tuple[int, int], list[int]]:
        shapes = [(spec.kv_heads, spec.head_dim) for spec in self.specs]
        return {shape: [layer for layer, own in enumerate(shapes) if own == shape] for shape in shapes}

    @property
    def shortest_window(self) -> int:
        return min(spec.window or self.max_positions for spec in self.specs)

    def weights_read(self, rows: float) -> float:
        return self.weight_count


def architecture(config: Any) -> Architecture:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming
    from transformers.pytorch_utils import Conv1D

    kind = f"it is a {config.model_type} model"
    if (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        or config.is_encoder_decoder
        or config.get_text_config() is not config
    ):
        raise UserError(f"{kind}, which is not a plain text decoder")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UserError(f"{kind} with {min(others)} layers, which is not supported")
    for key in ("attn_logit_softcapping", "attention_chunk_size", "alibi"):
        if getattr(config, key, None):
            raise UserError(f"{kind} with {key}, which is not supported")
    if not (positions := getattr(config, "max_position_embeddings", None)):
        raise UserError(f"{kind} with no max_position_embeddings, which is not supported")
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        positions = min(positions, rope["original_max_position_embeddings"])  # its frequencies change past this
    vars(config).pop("quantization_config", None)  # transformers gets the weights widened
    empty = empty_model(config)
    try:
        can_capture = runs_without_values(empty)
    except UserError as error:
        raise UserError(f"{kind}, and {error}") from None
    names = {module: name for name, module in empty.named_modules()}
    drafting = range(getattr(config, "num_nextn_predict_layers", None) or 0)  # MTP layers follow the last block
    return GeneralArchitecture(
        embedding=names[empty.get_input_embeddings()],
        blocks=(),
        norm=RMSNorm(None, empty.get_input_embeddings().weight.shape[1], 0.0),
        lm_head=names[empty.get_output_embeddings()],
        tied=getattr(config, "tie_word_embeddings", False),
        vocab_size=config.vocab_size,
        max_positions=positions,
        dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        unused=tuple(rf"\.layers\.{config.num_hidden_layers + layer}\." for layer in drafting),
        model_class=GeneralModel,
        config=config,
        weight_count=empty.num_parameters(exclude_embeddings=True),
        tensor_names=frozenset(empty.state_dict()),
        renamings=tuple(own for own in get_model_conversion_mapping(empty) if isinstance(own, WeightRenaming)),
        prefix=empty.base_model_prefix,
        transposed=frozenset(f"{name}.weight" for module, name in names.items() if isinstance(module, Conv1D)),
        can_capture=can_capture,
    )


def empty_model(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config)).eval()


def runs_without_values(empty: Any) -> bool:
    """A CUDA graph cannot hold a pass that reads a tensor on the host, which fails on the meta device too.

    An attention that we cannot run is refused here, before any weights are downloaded.
    """
    ids = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    use_attention(empty, lambda qkv, spec: qkv[:, : spec.heads * spec.head_dim])
    try:
        empty(input_ids=ids, position_ids=ids, use_cache=False)
    except (NotImplementedError, RuntimeError, TypeError):
        return False
    return True


def use_attention(model: Any, attend: Callable[[Tensor, AttentionSpec], Tensor]) -> None:
    """Send the model's attention to `attend`, which takes and gives what our kernels do."""
    from transformers import AttentionInterface

    AttentionInterface.register("draftwood", attention_interface)
    for module in model.modules():
        module.draftwood_attend = attend
    model.set_attn_implementation("draftwood")


def attention_interface(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, scaling: float | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Each input is [1, heads, rows, head_dim]. transformers makes no mask for an attention that it does not know."""
    (_, heads, rows, head_dim), config = q.shape, getattr(module, "config", None)
    masked = attention_mask is not None or not getattr(module, "is_causal", True)
    if masked or options.get("softcap") or v.shape != k.shape:
        raise UserError("its attention is not the ordinary causal kind")
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    window = options.get("sliding_window", getattr(config, "sliding_window", None) if slides else None)
    spec = AttentionSpec(heads, k.shape[1], head_dim, None, window or None, sinks=options.get("s_aux"))
    q = q if scaling is None else q * (scaling * head_dim**0.5)
    mixed = module.draftwood_attend(torch.cat([q, k, v], 1)[0].transpose(0, 1).reshape(rows, -1).contiguous(), spec)
    return mixed.to(q.dtype).view(1, rows, heads, head_dim), None


class OurLinear(nn.Module):
    def __init__(self, linear: Linear, like: Tensor) -> None:
        super().__init__()
        self.linear, self.weight = linear, nn.Parameter(like.new_empty(0))  # models ask it for its type and device

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.reshape(-1, x.shape[-1]).contiguous()).to(x.dtype).view(*x.shape[:-1], -1)


class GeneralModel(Model):
    architecture: GeneralArchitecture
    next_attention: Callable[[Tensor, AttentionSpec], Tensor]  # of the pass that is running
    known_hidden: Tensor | None = None

    def load(self, loader: WeightLoader) -> None:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        checkpoint, device, config = self.checkpoint, self.kernels.device, copy.deepcopy(self.architecture.config)
        log.info("%s is of no family that draftwood knows, so it runs on the general path", checkpoint.name)
        self.layers, self.can_capture, weights = [], self.architecture.can_capture, self.weights()
        config.vocab_size, config.tie_word_embeddings = self.architecture.vocab_size, self.architecture.tied
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        try:
            model, report = model_class.from_pretrained(
                None, config=config, state_dict=weights, dtype=self.kernels.dtype, output_loading_info=True
            )
            del weights
            if report["missing_keys"]:
                raise ValueError(f"its weights lack {min(report['missing_keys'])}")
            self.model, self.decoder = model.eval().requires_grad_(False), model.get_decoder()
            self.probe()
        except Exception as error:  # a model's own code may raise anything
            reason = one_line(error)[:300]
            raise UserError(f"cannot run the {config.model_type} model {checkpoint.name}: {reason}") from None
        checkpoint.check_all_used(report["unexpected_keys"])
        self.swap_linears(loader)
        for tensor in (*model.parameters(), *model.buffers()):  # copies, since some are mapped from the files
            wide = device.type == "cpu" and tensor.is_floating_point()
            tensor.data = tensor.data.to(device, torch.float32 if wide else None, copy=True)
        self.decoder.forward = partial(self.decode, self.decoder.forward)

    def weights(self) -> dict[str, Tensor]:
        """Those that are neither quantised nor adapted are only mapped, so they take no memory yet."""
        checkpoint, shape, weights = self.checkpoint, self.architecture, {}
        checkpoint.asked.intersection_update(shape.tables)  # forget any earlier load
        stored = {re.sub(r"\.(qweight|weight_packed)$", ".weight", name) for name in checkpoint.files}
        names = {*stored, *checkpoint.adapter.names, *shape.tables} - {shape.tied and shape.tables[1]}
        for name in sorted(names, key=lambda name: not name.endswith(".weight")):  # a weight reads its own scales
            is_scale = name in checkpoint.asked and not name.endswith(".weight")
            if name not in shape.tensor_names and (is_scale or cannot_matter(name, shape)):
                continue
            if name.endswith(".weight") or name in checkpoint.adapter.names:
                weight = checkpoint.weight(name)
                is_mapped = isinstance(weight, Tensor) and not checkpoint.adapter.updates(name)
                weights[name] = widened(weight) if is_mapped else widened(weight).to(self.kernels.dtype)
            elif (tensor := checkpoint.stored(name)) is not None:
                weights[name] = tensor
        return weights

    def probe(self) -> None:
        """Learn its attention's shapes, and check that nothing but attention and our positions joins its rows."""
        tokens = torch.linspace(0, self.architecture.vocab_size - 1, PROBED_TOKENS).long()
        expected, specs = self.decoder(input_ids=tokens[None], use_cache=False), []
        order = torch.arange(PROBED_TOKENS).flip(0)
        batch = Batch.of([Rows([0], order.tolist(), [1] * PROBED_TOKENS)], torch.device("cpu"))

        def attend(qkv: Tensor, spec: AttentionSpec) -> Tensor:
            specs.append(spec := replace(spec, sinks=None if spec.sinks is None else spec.sinks.float()))
            cache = ReferenceKernels().kv_cache(1, 1, spec.kv_heads, spec.head_dim)
            return cache.attention(0, spec)(qkv.float(), batch)

        self.next_attention = attend
        use_attention(self.model, lambda qkv, spec: self.next_attention(qkv, spec))
        hidden = self.decoder(input_ids=tokens[None, order], position_ids=order[None], use_cache=False)[0]
        drift = (hidden[:, order] - expected[0]).float().norm() / expected[0].float().norm()
        if not specs or not drift < (1e-3 if hidden.dtype == torch.float32 else 0.1):
            raise ValueError("its tokens meet in some other way than through transformers' attention interface")
        device, self.output_type = self.kernels.device, type(expected)
        placed = tuple(
            replace(spec, sinks=None if spec.sinks is None else spec.sinks.to(device, copy=True)) for spec in specs
        )
        self.architecture = replace(self.architecture, specs=placed, norm=RMSNorm(None, hidden.shape[2], 0.0))

    def swap_linears(self, loader: WeightLoader) -> None:
        from transformers.pytorch_utils import Conv1D

        swapped = [name for name, module in self.model.named_modules() if type(module) in (nn.Linear, Conv1D)]
        for name in (name for name in swapped if not name.endswith(ROUTERS)):
            module, is_output = self.model.get_submodule(name), name == self.architecture.lm_head
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            quantize = loader.sensitive_quantize if is_output else loader.quantize
            bias = None if module.bias is None else module.bias.clone()
            linear = self.kernels.linear(weight, bias, quantize=quantize, fp32_output=is_output)
            self.model.set_submodule(
                name, OurLinear(loader.adaptable(linear, Projection.whole(name, *weight.shape)), weight)
            )

    def adapt_tables(self, loras: LoraSet) -> None:
        """The output layer is among the swapped ones. As in peft, an embedding's own scale applies to its update."""
        table = self.model.get_input_embeddings()
        scale = float(getattr(table, "embed_scale", 1.0))
        vocab_size, width = table.weight.shape
        if adapted := loras.embedding(self.kernels, self.architecture.embedding, vocab_size, width, scale):
            table.register_forward_hook(lambda _, ids, x: adapted(ids[0][0], x[0].float())[None].to(x.dtype))

    def allocate(self, pages: int, kv_dtype: str = "auto", state_slots: int = 1) -> None:
        self.allocate_caches(pages, kv_dtype, state_slots)
        self.attentions = [self.attention(layer, spec) for layer, spec in enumerate(self.architecture.specs)]

    def __call__(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int] = (), lora_ids: LoraIds = None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        self.use_loras(lora_ids)
        attentions = iter(self.attentions)
        self.next_attention = lambda qkv, spec: next(attentions)(qkv, batch)
        ids = torch.as_tensor(tokens, device=self.kernels.device)
        positions = batch.positions.clamp(max=self.architecture.max_positions - 1)
        hidden = self.decoder(input_ids=ids[None], position_ids=positions[None], use_cache=False)[0]
        return hidden[0].float().contiguous(), {}

    def decode(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self.known_hidden is None:
            return forward(*args, **options)
        return self.output_type(last_hidden_state=self.known_hidden[None])

    def lm_head(self, hidden: Tensor, lora_ids: LoraIds = None) -> Tensor:
        """Models scale or cap their logits in their own `forward`, so that runs, with the decoder's result given."""
        self.use_loras(lora_ids)
        self.known_hidden = hidden
        try:
            return self.model(input_ids=hidden.new_zeros(1, len(hidden), dtype=torch.int64)).logits[0].contiguous()
        finally:
            self.known_hidden = None
