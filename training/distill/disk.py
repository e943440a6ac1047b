"""How much disk a run needs, and how much captured data it may hold at once."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from draftwood.spec.config import GB
from draftwood.spec.errors import UserError
from draftwood.training.data.jobs import OWN_PROMPT_TOKENS, Jobs
from draftwood.training.data.shards import Shards
from draftwood.training.recipe import DistillConfig

SPARE_BYTES = GB // 4  # for the rest of the machine
CHECKPOINT_BYTES = 256  # roughly, for each hidden size squared: one layer, and the optimizer's state for it
LEAST_ANSWERS = 64  # a round with fewer would spend its time loading the target


@dataclass(frozen=True)
class DiskBudget:
    projected_bytes: int  # of all the shards, if no completion ends early and the minutes do not run out
    shard_bytes: int  # what may be on the disk at once
    kept: bool  # the shards outlive the run, so there is only one round

    @classmethod
    def of(cls, config: DistillConfig, jobs: Jobs, shards: Shards, state_width: int, hidden_size: int) -> "DiskBudget":
        """Raises `UserError` unless there is room for the checkpoints and a useful round."""
        recipe, lengths = config.recipe, jobs.prompt_lengths.values()
        prompt_tokens = sum(lengths) / len(lengths) if lengths else OWN_PROMPT_TOKENS
        answer_bytes = 2 * state_width * min(prompt_tokens + recipe.max_answer_tokens, recipe.max_positions)
        answer_bytes += 6 * recipe.label_tokens * recipe.max_answer_tokens
        answers = min(math.inf if jobs.endless else len(lengths), recipe.answer_tokens / recipe.max_answer_tokens)
        # A checkpoint is written beside the one that it replaces. Those of an earlier attempt are counted as free.
        earlier_bytes = sum(path.stat().st_size for path in config.out.glob("unfinished/*.pt"))
        reserve = SPARE_BYTES + 2 * CHECKPOINT_BYTES * hidden_size**2 - earlier_bytes
        _require(config.out, reserve)
        if shards.folder.stat().st_dev != config.out.stat().st_dev:
            reserve = SPARE_BYTES
        held = shards.size_bytes()
        free = _require(shards.folder, reserve + max(min(answers, LEAST_ANSWERS) * answer_bytes - held, 0))
        allowed = math.inf if config.data else recipe.disk_gb * GB
        return cls(int(answers * answer_bytes), int(min(free + held - reserve, allowed)), bool(config.data))

    def __str__(self) -> str:
        size = f"the captured data will take up to {self.projected_bytes / GB:,.2f} GB"
        if self.projected_bytes <= self.shard_bytes:
            return size
        if self.kept:
            return f"{size}, and capture ends at the {self.shard_bytes / GB:,.2f} GB that fit in --data"
        return f"{size}, so it is captured and trained on in rounds of at most {self.shard_bytes / GB:,.2f} GB"


def _require(folder: Path, needed_bytes: float) -> int:
    if (free := shutil.disk_usage(folder).free) < needed_bytes:
        raise UserError(
            f"distilling needs {needed_bytes / GB:.2f} GB on the disk of {folder}, and {free / GB:.2f} GB is free"
        )
    return free
