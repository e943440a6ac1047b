"""Choose what a run with no `--init` starts from: a graft, or nothing."""

import math
import shutil

import torch
from accelerate import Accelerator

from draftwood.drafts.eagle3.checkpoint import is_head, load_head, save_head
from draftwood.drafts.eagle3.config import Eagle3Checkpoint, default_aux_layers
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.training.data.batches import Batch, grouped
from draftwood.training.data.shards import Entry, read_example
from draftwood.training.monitor import Monitor
from draftwood.training.objective import Acceptance
from draftwood.training.plan import Plan
from draftwood.training.student import Statistics, Student
from draftwood.training.warm_start import find_donor, graft, open_donor_model
from draftwood.training.workspace import Workspace

GRAFT_SHARE = 0.5  # of the minutes that capture leaves, at most
COMPARED_ANSWERS = 8
LEAST_GAIN = 1.1  # a new head learns faster at first, so a graft that is only level with it is not worth having


def usable_donor(plan: Plan, target: Checkpoint, workspace: Workspace, monitor: Monitor) -> Eagle3Checkpoint | None:
    """Its model is fetched now, so that a fault comes before any capture."""
    grafted = is_head(workspace.start / "graft")
    if workspace.has_checkpoint and not grafted:
        return None
    donor = find_donor(plan.recipe.donor, target)
    try:
        if donor and not grafted:
            open_donor_model(donor)
    except UserError as error:
        if plan.recipe.donor != "auto":
            raise
        monitor.warn(f"starting from nothing, since a graft needs its donor's model: {error}")
        return None
    return donor


def grafted_start(
    plan: Plan,
    target: Checkpoint,
    donor: Eagle3Checkpoint,
    data: tuple[list[Entry], list[Entry]],
    accelerator: Accelerator,
    workspace: Workspace,
    monitor: Monitor,
) -> Eagle3Checkpoint | None:
    """The graft, if it beats a new head on held-out answers. It is stored for other processes and attempts."""
    folder, (entries, held_out), device = workspace.start / "graft", data, accelerator.device
    if accelerator.is_main_process and not is_head(folder):
        monitor.say(f"grafting the draft of {donor.card['target']['name']}")
        left_s = plan.recipe.minutes * 60 - workspace.wall_s if plan.recipe.minutes else math.inf
        aux_layers = default_aux_layers(target.architecture.layers)
        head = graft(donor, target, aux_layers, entries, device, GRAFT_SHARE * left_s)
        sample = Statistics.of(entries[:COMPARED_ANSWERS], target.architecture.vocab_size)
        grafted, new = (
            _acceptance(Student(plan, target, base, sample, device), held_out, device) for base in (head, None)
        )
        wins = grafted > LEAST_GAIN * new
        scores = f"held-out tokens a step before training are {grafted:.2f} grafted and {new:.2f} from nothing"
        monitor.say(f"{scores}, so training starts from {'the graft' if wins else 'nothing'}")
        if wins:
            shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
            partial.mkdir(parents=True)
            save_head(head, partial)
            partial.rename(folder)
            workspace.note()
    accelerator.wait_for_everyone()
    return load_head(folder) if is_head(folder) else None


def _acceptance(student: Student, held_out: list[Entry], device: torch.device) -> float:
    groups = grouped(held_out[:COMPARED_ANSWERS], student.plan.recipe.batch_tokens)
    batches = (Batch.of([read_example(entry) for entry in group], device) for group in groups)
    return Acceptance.of(student.objective.tally(student.bare, batches)).chain_tokens
