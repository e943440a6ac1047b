"""The sizes that the benchmark times."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from draftwood.evals.gpu.random_model import LLAMA_8B, TINY, Case

SIZES = ((1, 1), (1, 16), (1, 64), (1, 256), (16, 1), (16, 8), (16, 16), (64, 1), (64, 4), (64, 8), (64, 16))


class Demand(NamedTuple):
    sequences: int
    prompt_tokens: int


@dataclass(frozen=True)
class Workload:
    model: dict[str, Any] = field(default_factory=LLAMA_8B.copy)
    quantize: str = "none"
    kv_dtype: str = "auto"
    demands: tuple[Demand, ...] = (
        Demand(1, 1024),
        Demand(64, 1024),
        Demand(16, 1024),
        Demand(1, 3584),
        Demand(64, 3584),
    )
    engine_steps: int = 32  # in each window that is timed
    answer_tokens: int = 2560  # more than a sequence gains in all the windows
    passes: tuple[Case, ...] = (*(Case(*size, 1024) for size in SIZES), Case(1, 64, 8192), Case(1, 2048, 0))
    attention: tuple[Case, ...] = (Case(64, 1, 4096), Case(1, 64, 4096), Case(64, 8, 2048), Case(1, 2048, 2048))
    prompt: Case = field(default=Case(1, 2048, 8192))  # its rows and its context, for single kernels
    skewed: tuple[int, int] = (64, 32768)  # sequences, and the one long context among them
    quantized_rows: tuple[int, ...] = (16, 64, 256, 1024)
    experts: tuple[int, int, int, int] = (128, 8, 2048, 768)  # Qwen3-30B-A3B's routed, chosen, hidden and inner
    gated_delta: tuple[int, int, int, int] = (16, 32, 128, 128)  # Qwen3-Next's key heads, heads and their two sizes
    layer_rows: tuple[tuple[int, int], ...] = ((1, 1), (1, 16), (64, 1), (64, 4), (1, 2048))  # sequences, and of each
    lora_rows: tuple[tuple[int, int], ...] = ((1, 1), (1, 16), (8, 1), (8, 8), (64, 1), (64, 8), (1, 2048))
    trainer_steps: int = 20
    example: tuple[int, int] = (128, 256)  # the tokens of a prompt and of its answer, for the trainer
    recipe_changes: tuple[str, ...] = ()
    repeats: int = 11
    bandwidth_bytes: int = 2 << 30
    scratch: str | None = None  # a folder that is deleted even if a worker is killed

    def rehearsal(self) -> "Workload":
        """The same kernels, with as little work as compiles them."""
        return replace(self, model=self.model | {"num_hidden_layers": 1}, engine_steps=1, repeats=1)


INTERPRETED = Workload(  # for Triton's interpreter, which shows that the tables run, and times nothing of use
    model=TINY | {"num_hidden_layers": 1, "num_key_value_heads": 2},
    demands=(Demand(1, 8),),
    engine_steps=1,
    answer_tokens=120,
    passes=(Case(1, 2, 20),),
    attention=(Case(1, 2, 20),),
    prompt=Case(1, 2, 32),
    skewed=(2, 32),
    quantized_rows=(2,),
    experts=(4, 2, 32, 32),
    gated_delta=(1, 2, 16, 16),
    layer_rows=((2, 2),),
    lora_rows=((2, 2),),
    example=(4, 8),
    recipe_changes=("batch_tokens=16",),
    repeats=1,
    bandwidth_bytes=1 << 20,
)
