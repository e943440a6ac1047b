"""What one `draftwood distill` was asked to do. Importing this does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from draftwood.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    out: Path
    recipe: Recipe
    prompts: Path | None = None  # None has the target write its own
    encoding: str | None = None  # of the prompts; None detects it
    use_answers: bool = False
    init: str | None = None  # a draft to continue, or auto for the shipped one
    lora: bool = False
    data: Path | None = None  # where captured data is kept for other runs; None deletes it at the end
    device: str = "auto"
    threads: int | None = None
    kv_cache_gb: float | None = None
    chat_template: str | None = None
    wandb: str | None = None  # a project
