"""The kernel interface on the C++ in `native/`. Activations are contiguous float32 throughout."""

import importlib
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftwood.verify_kernels.batch import MAX_DRAFTED_ROWS, Batch
from draftwood.verify_kernels.codes import Blocks, Codes, Table, Weight, parts_of, widened
from draftwood.verify_kernels.cpu.arena import Arena
from draftwood.verify_kernels.cpu.lora import pack_lora
from draftwood.verify_kernels.cpu.machine import choose_instruction_set, usable_cores
from draftwood.verify_kernels.errors import UnsupportedError
from draftwood.verify_kernels.graph_kernels import GraphKernels
from draftwood.verify_kernels.identity import identity
from draftwood.verify_kernels.interface import (
    SILU,
    Activation,
    AttentionSpec,
    Block,
    ExpertsSpec,
    ExpertWeights,
    GatedDeltaSpec,
    Linear,
    LogitsLayout,
    LoraMapping,
    Loras,
    Norm,
    Pick,
    Ranking,
    SamplingMetadata,
    Stack,
    WeightCache,
)
from draftwood.verify_kernels.reference import penalize, soft_cap

PACK_ROWS = 2048  # widened at a time while loading, to bound memory
TIMED_PAGES = 80  # start-up times steps on the first pages, so they must be real memory
FLOAT = torch.float32


def address(x: Tensor, *shape: int) -> int:
    if x.shape != shape or x.dtype is not FLOAT or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 of {shape}, not {x.dtype} of {tuple(x.shape)}")
    return x.data_ptr()


def address_or_null(x: Tensor | None) -> int:
    return 0 if x is None else address(x, *x.shape)


def lora_ids(mapping: LoraMapping | None, rows: int) -> tuple[int, ...]:
    """The last argument of a `run`: their address, if any row has an adapter."""
    if mapping is None or (ids := mapping.ids) is None:
        return ()
    if ids.shape != (rows,) or ids.dtype is not torch.int64 or not ids.is_contiguous():
        raise ValueError(f"expected {rows} contiguous int64 ids, not {ids.dtype} of {tuple(ids.shape)}")
    return (ids.data_ptr(),)


class CpuRowOp:
    mapping: LoraMapping | None = None  # once it has adapters

    def __init__(self, native: Any, outputs: int, inputs: int, *held: object) -> None:
        """`held` is whatever the C++ has the address of."""
        self.native, self.outputs, self.inputs, self.held = native, outputs, inputs, held

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        ids = lora_ids(self.mapping, rows)
        if add_to is None:
            out = torch.empty(rows, self.outputs, dtype=FLOAT)
            self.native.run(address(x, rows, self.inputs), rows, out.data_ptr(), False, *ids)
            return out
        self.native.run(address(x, rows, self.inputs), rows, address(add_to, rows, self.outputs), True, *ids)
        return add_to


class CpuLinear(CpuRowOp):
    gated = rounded = False

    def __init__(self, kernels: "CpuKernels", native: Any, outputs: int, inputs: int, norm: Norm | None) -> None:
        super().__init__(native, outputs, inputs, norm)
        self.kernels = kernels
        self.memory, self.formats = kernels.arena.take(native.bytes()), kernels.formats
        native.use_memory(self.memory.data_ptr())

    def pack(self, weight: Weight, bias: Tensor | None) -> None:
        end = 0
        for part in parts_of(weight):
            start, end = end, end + len(part)
            rows = part.widened() if isinstance(part, Codes) else part
            self.replace_rows(range(start, end), rows, None if bias is None else bias[start:end])

    def replace_rows(self, rows: Sequence[int], weight: Table, bias: Tensor | None = None) -> None:
        for at in range(0, len(rows), PACK_ROWS):
            part = slice(at, at + PACK_ROWS)
            numbers = widened(weight[part])
            numbers = numbers.to("cpu", numbers.dtype if numbers.dtype in self.formats else FLOAT).contiguous()
            biases = None if bias is None else bias[part].to("cpu", FLOAT).contiguous()
            count = len(rows[part])
            if numbers.shape != (count, self.inputs):
                raise ValueError(f"expected weights of {(count, self.inputs)}, not {tuple(numbers.shape)}")
            source = self.formats[numbers.dtype], numbers.data_ptr()
            self.native.set_rows(list(rows[part]), *source, 0 if biases is None else address(biases, count))

    def add_loras(self, mapping: LoraMapping, loras: Loras) -> None:
        """A step reads every adapter that it uses, so beside integer weights they are kept in 8 bits."""
        self.mapping, self.lora_memory, kernels = mapping, list[Tensor](), self.kernels
        dtype = torch.int8 if self.rounded else kernels.dtype
        for index, parts in loras.items():
            packed = pack_lora(parts, self.outputs, self.gated, dtype)
            held = [kernels.arena.take(own.nbytes).view(own.dtype).view(own.shape).copy_(own) for own in packed]
            self.lora_memory += held
            stored = self.formats.get(dtype, kernels.native.Format.int8), *packed.a.shape, packed.b.shape[1]
            self.native.set_lora(index, *stored, *(own.data_ptr() for own in held))


class CpuExperts(CpuRowOp):
    def __init__(self, native: Any, router: CpuLinear, layers: Sequence[tuple[CpuLinear, CpuLinear]]) -> None:
        super().__init__(native, router.inputs, router.inputs)
        self.router, self.layers = router, layers

    def add_loras(self, mapping: LoraMapping, gate_ups: Sequence[Loras], downs: Sequence[Loras]) -> None:
        self.mapping = mapping
        for (gate_up, down), *loras in zip(self.layers, gate_ups, downs, strict=True):
            gate_up.add_loras(mapping, loras[0])
            down.add_loras(mapping, loras[1])


class CpuAttention:
    def __init__(self, cache: "CpuCache", layer: int, spec: AttentionSpec) -> None:
        self.cache, self.kernels, self.spec = cache, cache.kernels, spec
        self.query_width, self.kv_width = spec.heads * spec.head_dim, 2 * spec.kv_heads * spec.head_dim
        rope = 0 if spec.rope is None else address(spec.rope, len(spec.rope), spec.head_dim)
        norms = map(self.kernels.native_norm, (spec.q_norm, spec.k_norm, spec.v_norm))
        tables = address_or_null(spec.sinks), address_or_null(spec.query_scales)
        self.inputs = self.query_width * (1 + spec.output_gate) + (0 if spec.shares_kv else self.kv_width)
        self.native = self.kernels.native.Attention(
            cache.native,
            layer,
            spec.heads,
            rope,
            *spec.windows,
            spec.first_key,
            *norms,
            *tables,
            spec.output_gate,
            spec.shares_kv,
        )

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        rows, native_batch = self.kernels.native_batch(batch)
        out = torch.empty(rows, self.query_width, dtype=FLOAT)
        self.native.run(address(qkv, rows, self.inputs), native_batch, out.data_ptr())
        return out

    def store(self, kv: Tensor, batch: Batch) -> None:
        rows, native_batch = self.kernels.native_batch(batch)
        self.native.run(address(kv, rows, self.kv_width), native_batch, 0)


class CpuGatedDelta:
    def __init__(self, kernels: "CpuKernels", spec: GatedDeltaSpec, slots: int) -> None:
        for size in (spec.key_dim, spec.value_dim):
            kernels.check_head_size(size)
        self.kernels, self.spec = kernels, spec
        # Memory is touched only as sequences come to use it.
        self.states, self.drafted = torch.empty(slots, *spec.state_shape), torch.empty(MAX_DRAFTED_ROWS, spec.inputs)
        self.states[0] = 0  # passes that are only timed read this one
        self.native = kernels.native.GatedDelta(
            *(spec.key_heads, spec.heads, spec.key_dim, spec.value_dim, len(spec.conv)),
            *map(address_or_null, (spec.conv, spec.decay_rates, spec.dt_bias)),
            kernels.native_norm(spec.norm),
            *(self.states.data_ptr(), self.drafted.data_ptr(), MAX_DRAFTED_ROWS),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        rows, native_batch = self.kernels.native_batch(batch)
        out = torch.empty(rows, self.spec.heads * self.spec.value_dim, dtype=FLOAT)
        self.native.run(address(x, rows, self.spec.inputs), native_batch, out.data_ptr())
        return out

    def commit(self, batch: Batch, paths: Tensor) -> None:
        self.native.commit(self.kernels.native_batch(batch)[1], paths.tolist())


class CpuStack(Stack):
    """Streaming weights evicts the interpreter from the caches, so each return to Python costs several microseconds."""

    def __init__(self, kernels: "CpuKernels", blocks: Sequence[Any]) -> None:
        self.kernels, self.blocks = kernels, blocks  # the C++ holds the addresses of their operations
        self.inputs, self.outputs = blocks[0].mixer.project.inputs, blocks[0].mixer.out.outputs
        chains = [[[op.native for op in part.ops] for part in (block.mixer, block.feed_forward)] for block in blocks]
        self.native = kernels.native.Stack(chains)
        ops = (op for block in blocks for op in (*block.mixer.ops, *block.feed_forward.ops))
        self.mapping = next((op.mapping for op in ops if isinstance(op, CpuRowOp) and op.mapping), None)

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, aux_layers: Collection[int] = ()
    ) -> dict[int, Tensor]:
        rows, native_batch = self.kernels.native_batch(batch)
        states = {layer: torch.empty(rows, self.outputs, dtype=FLOAT) for layer in aux_layers}
        copies = [(layer, state.data_ptr()) for layer, state in states.items()]
        streams = address(x, rows, self.inputs), address(residual, rows, self.outputs)
        self.native.run(*streams, native_batch, copies, *lora_ids(self.mapping, rows))
        return states


class CpuCache:
    def __init__(self, kernels: "CpuKernels", data: Tensor, native: Any) -> None:
        self.kernels, self.data, self.native = kernels, data, native

    def attention(self, layer: int, spec: AttentionSpec) -> CpuAttention:
        return CpuAttention(self, layer, spec)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.native.move(list(sources), list(targets))


class CpuKernels:
    backend, device, draft_quantize = "cpu", torch.device("cpu"), "int8"
    gathers_blocks = True
    integer_schemes: Sequence[str] = ("int4", "int5", "int6", "int8")
    graphs: GraphKernels | None = None
    weight_cache: WeightCache | None = None

    def __init__(self, dtype: torch.dtype = FLOAT, threads: int | None = None, isa: str | None = None) -> None:
        isa, threads = choose_instruction_set(isa), threads or usable_cores()
        self.name, self.dtype = f"cpu ({isa}, {threads} thread{'s' * (threads > 1)})", dtype
        self.native = importlib.import_module(f"draftwood.verify_kernels.cpu._{isa}")
        self.native.set_threads(threads)
        torch.set_num_threads(1)  # it only copies a few rows, and its idle threads would spin on our cores
        self.quickest_kv_dtype = "int16" if self.native.HAS_SHORT_PRODUCTS and dtype is not FLOAT else "auto"
        self.arena = Arena()
        self.formats = {getattr(torch, name): self.native.Format[name] for name in ("float32", "bfloat16", "float16")}
        self.last_batch: tuple[Batch | None, tuple[int, Any]] = (None, (0, None))

    def format(self, name: str, plain: str, allowed: tuple[str, ...], what: str) -> Any:
        if name != plain and name not in allowed:
            raise UnsupportedError(f"a CPU cannot run {name} {what}; use {' or '.join(allowed)}")
        return self.formats[self.dtype] if name == plain else self.native.Format[name]

    def native_norm(self, norm: Norm | None) -> Any:
        return self.native.Norm(address(norm.weight, len(norm.weight)), norm.eps) if norm else self.native.Norm(0, 0.0)

    def native_batch(self, batch: Batch) -> tuple[int, Any]:
        """Every layer of a pass brings the same batch."""
        last, converted = self.last_batch
        if last is not batch:
            converted = sum(len(rows.trunks) for rows in batch.sequences), self.native.Batch(batch.sequences)
            self.last_batch = batch, converted
        return converted

    def linear(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation = SILU,
        quantize: str = "none",
        fp32_output: bool = False,
    ) -> CpuLinear:
        outputs, inputs = len(weight) // (2 if gated else 1), weight.shape[1]
        kept = ["mxfp4"] if isinstance(weight, Codes) and weight.is_mxfp4 else []
        kept += [quantize] if quantize in self.integer_schemes else []
        stored = self.format(quantize, "none", ("int8", "int4", *kept), "weights")
        native = self.native.Linear(
            stored, outputs, inputs, gated, self.native_norm(norm), self.native.Activation(*activation)
        )
        linear = CpuLinear(self, native, outputs, inputs, norm)
        linear.gated, linear.rounded = gated, quantize in self.integer_schemes
        if self.weight_cache is None:
            linear.pack(weight, bias)
        else:
            sources = [self.native, sys.modules[__name__], stored.name, gated, weight, bias]
            packed = [linear.memory.numpy(), native.scales(), native.biases()]
            self.weight_cache.fill("weights", partial(identity, sources), packed, partial(linear.pack, weight, bias))
        return linear

    def scheme_that_keeps(self, codes: Codes) -> str | None:
        """No other does: integer products need weights that were rotated before they were rounded."""
        return "mxfp4" if codes.is_mxfp4 else None

    def norm(self, norm: Norm) -> CpuRowOp:
        width = len(norm.weight)
        return CpuRowOp(self.native.NormOp(self.native_norm(norm), width), width, width, norm)

    def experts(
        self, spec: ExpertsSpec, router: Linear, weights: Iterable[ExpertWeights], quantize: str = "none"
    ) -> CpuExperts:
        assert isinstance(router, CpuLinear)
        linear = partial(self.linear, activation=spec.activation, quantize=quantize)
        layers = [(linear(w.gate_up, w.gate_up_bias, gated=True), linear(w.down, w.down_bias)) for w in weights]
        gate_ups, downs = ([layer.native for layer in side] for side in zip(*layers, strict=True))
        native = self.native.Experts(router.native, gate_ups, downs, spec.routed, spec.top_k, spec.renormalize)
        return CpuExperts(native, router, layers)

    def gated_delta(self, spec: GatedDeltaSpec, slots: int) -> CpuGatedDelta:
        return CpuGatedDelta(self, spec, slots)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        for row in logits:  # torch may round a tensor's last few values in another way, so each row is a tensor
            soft_cap(row, cap)
        return logits

    def fuse(self, blocks: Sequence[Block]) -> Stack:
        ops = (op for block in blocks for op in (*block.mixer.ops, *block.feed_forward.ops))
        own = all(isinstance(op, CpuRowOp | CpuAttention | CpuGatedDelta) for op in ops)
        return CpuStack(self, blocks) if own and all(type(block) is Block for block in blocks) else Stack(blocks)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.norm(norm)(x)

    def gather(self, *picks: Pick, scale: Tensor | None = None) -> Tensor:
        parts, columns, decoded = [], 0, []
        for table, rows, norm in picks:
            if isinstance(table, Blocks) and table.kind != "Q8_0":  # which the C++ reads as it is
                table, rows = table[slice(None) if rows is None else rows].widened(), None
                decoded.append(table)  # the C++ has only its address
            is_packed = isinstance(table, Blocks)
            numbers = torch.from_numpy(table.data) if is_packed else table
            if not numbers.is_contiguous():
                raise ValueError("expected a contiguous table")
            (height, width), stored = table.shape, self.native.Format.int8 if is_packed else self.formats[table.dtype]
            chosen = rows if isinstance(rows, list) else range(height) if rows is None else rows.tolist()
            parts.append((numbers.data_ptr(), stored, height, width, chosen, self.native_norm(norm)))
            columns += width
        out = torch.empty(len(chosen), columns, dtype=FLOAT)
        self.native.gather(parts, 0 if scale is None else address(scale, columns), out.data_ptr(), len(chosen), columns)
        return out

    def check_head_size(self, head_dim: int) -> None:
        if head_dim % 16 or head_dim > self.native.MAX_HEAD_DIM:
            raise UnsupportedError(
                f"the CPU kernels need a head size that is a multiple of 16, up to {self.native.MAX_HEAD_DIM}, not "
                f"{head_dim}; --backend reference runs any"
            )

    def native_cache(self, at: int, layers: int, pages: int, kv_heads: int, head_dim: int, kv_dtype: str) -> Any:
        self.check_head_size(head_dim)
        stored = self.format(kv_dtype, "auto", ("int8", "int16"), "KV")
        return self.native.Cache(stored, at, layers, pages, kv_heads, head_dim)

    def kv_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int, kv_dtype: str = "auto") -> CpuCache:
        size = layers * pages * self.page_bytes(kv_heads, head_dim, kv_dtype)
        data = Arena().take(size).view(layers, pages, -1)
        data[:, :TIMED_PAGES].zero_()  # the rest becomes resident as it is used
        return CpuCache(self, data, self.native_cache(data.data_ptr(), layers, pages, kv_heads, head_dim, kv_dtype))

    def page_bytes(self, kv_heads: int, head_dim: int, kv_dtype: str = "auto") -> int:
        return int(self.native_cache(0, 1, 1, kv_heads, head_dim, kv_dtype).page_bytes())

    def penalize(self, logits: Tensor, history: Tensor, slots: Tensor, penalties: Tensor, layout: LogitsLayout) -> None:
        penalize(logits, history, slots, penalties, layout)

    def sample(self, logits: Tensor, how: SamplingMetadata, position: int) -> int:
        size = logits.shape[0]
        temperature, top_k, top_p, min_p, seed = how
        token = self.native.draw(
            address(logits, size), size, temperature, min(top_k, size), top_p, min_p, seed, position
        )
        if token < 0:
            raise FloatingPointError("no token has a finite logit")
        return int(token)

    def rank(self, logits: Tensor, count: int, totals: bool = True) -> Ranking:
        return Ranking(*self.native.rank(address(logits, *logits.shape), *logits.shape, count, totals))

    def reader(self, size_bytes: int) -> Callable[[], object]:
        memory = Arena().take(size_bytes).fill_(1)
        return lambda: self.native.read_memory(memory.data_ptr(), size_bytes)

    def synchronize(self) -> None:
        """Every kernel has finished by the time it returns."""
