"""The benchmark's tables, the most important first."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from draftwood.evals.gpu.attention import attention_rows, flex
from draftwood.evals.gpu.engine import engine_rows, ranks_rows
from draftwood.evals.gpu.kernels import kernel_rows
from draftwood.evals.gpu.layers import experts_rows, gated_delta_rows, lora_rows
from draftwood.evals.gpu.simulated import PUBLISHED_TOKENS_PER_STEP
from draftwood.evals.gpu.steps import transformers_rows, verify_rows
from draftwood.evals.gpu.tiles import attention_tile_rows, product_tile_rows, prompt_tile_rows
from draftwood.evals.gpu.trainer import trainer_rows
from draftwood.evals.gpu.workload import Workload
from draftwood.evals.results import Record
from draftwood.evals.selftest import roofline
from draftwood.evals.selftest.tasks import Task
from draftwood.verify_kernels.errors import UnsupportedError
from draftwood.verify_kernels.interface import Kernels

ENGINE = (
    "Times are measured, with the real controller and lookup. Acceptance is SIMULATED: the head is right as often as "
    f"gives EAGLE-3's published {PUBLISHED_TOKENS_PER_STEP} tokens a step in its tree of 60 nodes."
)
FLOOR = "The floor is the time to read {} once."
TILES = "The first candidate for each work is the one that is used."
PEER = "The peer is {}, which gets unpaged keys and does no RoPE."


class Table(NamedTuple):
    name: str
    rows: Callable[..., Iterable[Record]]  # of the kernels, and `work`
    note: str
    share: float = 0.12  # of the time, at most. They add up to more than all of it, since most need far less
    compiles: bool = True


def roofline_rows(kernels: Kernels, work: Workload) -> Iterable[Record]:
    if kernels.device.type != "cuda":
        raise UnsupportedError("its sizes are too large for the interpreter")
    return roofline.roofline(kernels)


TABLES = (
    Table("engine", engine_rows, ENGINE, share=0.45),
    Table("verify pass", verify_rows, FLOOR.format("the weights and keys")),
    Table("attention", attention_rows, f"{FLOOR.format('the keys')} {PEER.format('masked SDPA')}"),
    Table("single kernels", kernel_rows, "Each is beside the same work unquantised, spread evenly or unfiltered."),
    Table("experts", experts_rows, f"One layer. {FLOOR.format('the experts that some row chose')}"),
    Table("gated delta", gated_delta_rows, "One layer. A tree's time includes the commit of its path."),
    Table("adapters", lora_rows, "One block with adapters of rank 16 on every projection, beside one with none."),
    Table("attention tiles", attention_tile_rows, TILES),
    Table("product tiles", product_tile_rows, "Start-up also times most of these, and uses the quickest."),
    Table("prompt tiles", prompt_tile_rows, TILES),
    Table("roofline", roofline_rows, roofline.NOTE),
    Table("trainer", trainer_rows, "The GPU recipe, on a new head and random data.", compiles=False),
    Table("tensor ranks", ranks_rows, "Two cards with no draft, to set against one.", share=0.25, compiles=False),
    Table("transformers", transformers_rows, "The verify pass's rows as a chain, not quantised.", compiles=False),
    Table("FlexAttention", partial(attention_rows, peer=flex), PEER.format("FlexAttention, compiled"), share=0.25),
)


def table_tasks(work: Workload, budget_s: float) -> tuple[list[Task], list[Task]]:
    """The tables, and their rehearsals."""
    tables = [Task(t.name, partial(t.rows, work=work), t.note, t.share * budget_s) for t in TABLES]
    rehearsals = [Task(t.name, partial(t.rows, work=work.rehearsal())) for t in TABLES if t.compiles]
    return tables, rehearsals
