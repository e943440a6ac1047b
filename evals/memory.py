"""How much memory a model needs, whole or cut into stages or ranks. It reads the model's settings, not its weights."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from draftwood.spec.config import GB
from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.families import read_architecture
from draftwood.spec.models.layers.experts import ExpertsConfig
from draftwood.spec.models.layers.gated_delta import GatedDeltaConfig
from draftwood.spec.models.quantization_config import declared, layers_of
from draftwood.spec.parallel.shard import most_ranks
from draftwood.spec.parallel.stage import possible_cuts, stage_layers
from draftwood.spec.scheduling.pool_size import GPU_HEADROOM_BYTES
from draftwood.spec.utils.files import read_json
from draftwood.spec.utils.sources import model_folder

BITS = {"int8": 8.0, "fp8": 8.0, "int4": 4.5}  # with their scales
RESERVE_BYTES = {"cpu": 1 * GB, "cuda": GPU_HEADROOM_BYTES + GB // 2}  # libraries, activations and logits


class Bits(NamedTuple):
    """For each weight."""

    mixers: float
    dense: float
    experts: float
    output: float
    embedding: float


def read_model(name: str, quantize: str) -> tuple[Architecture, Bits]:
    if (folder := model_folder(name)).is_file():
        checkpoint = Checkpoint.open(name)
        shape, stored_bytes = (
            checkpoint.architecture,
            sum(p.stat().st_size for p in {p for p, _ in checkpoint.files.values()}),
        )
        weights = shape.block_weight_count + (2 - shape.tied) * shape.vocab_size * shape.hidden_size
        bits = Bits(*[8 * stored_bytes / weights] * 5)
    elif not (folder / "config.json").is_file():
        raise UserError(f"{name} is an adapter; name its base, which needs as much memory")
    else:
        shape, settings = read_architecture(folder, name), declared(read_json(folder / "config.json"), folder)
        plain = 8.0 * (2 if settings else shape.dtype.itemsize)
        if settings.get("quant_method") == "mxfp4":
            bits = Bits(plain, plain, 4.25, plain, plain)
        else:  # other kinds of codes are converted to int8
            is_int4 = any(
                4 in (own.get("bits"), own.get("type") == "int" and own.get("num_bits")) for own in layers_of(settings)
            )
            own = BITS["int4" if is_int4 else "int8"] if settings else plain
            bits = Bits(own, own, own, plain, plain)
    if quantize != "none":  # attention's inputs and the output layer keep 8 bits
        bits = Bits(8.0, BITS[quantize], BITS[quantize], 8.0, bits.embedding)
    if not shape.blocks:
        raise UserError(f"{name} runs on the general path, which is neither cut up nor sized")
    return shape, bits


@dataclass(frozen=True)
class Sizer:
    whole: Architecture
    bits: Bits
    device: str  # cpu or cuda
    kv_bytes: int  # of one number
    sequences: int  # that are to run at once
    context: int  # of each

    def weights_bytes(self, part: Architecture, is_first: bool) -> float:
        bits, table = self.bits, part.vocab_size * part.hidden_size
        total = is_first * (
            table * (bits.output + bits.embedding) + bits.dense * self.whole.weights_read(1) / self.whole.layers
        )
        for mixer, mlp in part.blocks:
            mlp_bits = bits.experts if isinstance(mlp, ExpertsConfig) else bits.dense
            total += bits.mixers * mixer.weights_read(math.inf) + mlp_bits * mlp.weights_read(math.inf)
        return total / 8

    def pool_bytes(self, part: Architecture) -> float:
        numbers = sum(2 * heads * size * len(layers) for (heads, size), layers in part.kv_layers.items())
        recurrent = (mixer for mixer, _ in part.blocks if isinstance(mixer, GatedDeltaConfig))
        states = sum(4 * (own.heads * own.key_dim * own.value_dim + own.conv_taps * own.channels) for own in recurrent)
        return self.sequences * (self.context * numbers * self.kv_bytes + states)

    def largest(self, parts: list[Architecture]) -> float:
        needs = (self.weights_bytes(part, not rank) + self.pool_bytes(part) for rank, part in enumerate(parts))
        return max(needs) + RESERVE_BYTES[self.device]

    def stages(self) -> Iterator[tuple[int, float]]:
        """Each number of them, and what the largest needs."""
        for count in range(1, len(possible_cuts(self.whole)) + 2):
            yield count, self.largest([self.whole.stage(own) for own in stage_layers(self.whole, count, "")])

    def ranks(self) -> Iterator[tuple[int, float]]:
        for count in range(1, most_ranks(self.whole) + 1):
            with suppress(ValueError):
                yield count, self.largest([self.whole.shard(0, count) if count > 1 else self.whole])


def fewest(choices: Callable[[], Iterator[tuple[int, float]]], memory_bytes: float) -> dict[str, float] | None:
    return next(({"count": n, "each_gb": need / GB} for n, need in choices() if need <= memory_bytes), None)
