"""The first half of a run: fill the shards, until the prompts, the tokens or the minutes run out."""

import shutil

from accelerate import Accelerator

from draftwood.drafts.loader import build_engine
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.training.data.capture import Capture
from draftwood.training.data.jobs import Jobs
from draftwood.training.data.shards import SHARD_BYTES, Entry, Shards
from draftwood.training.monitor import Monitor
from draftwood.training.plan import Plan
from draftwood.training.workspace import Workspace

SPARE_DISK_BYTES = 2**30 + SHARD_BYTES  # for checkpoints, and for the rest of the machine


def collect(
    plan: Plan,
    jobs: Jobs,
    shards: Shards,
    aux_layers: tuple[int, ...],
    hidden_size: int,
    accelerator: Accelerator,
    workspace: Workspace,
    monitor: Monitor,
) -> None:
    """Each process answers its own share of the jobs, with an engine of its own."""
    recipe, rank, ranks = plan.recipe, accelerator.process_index, accelerator.num_processes
    earlier = {entry.job: entry.answer_tokens for entry in shards.index()}
    accelerator.wait_for_everyone()  # nobody writes until all have looked
    tokens, answers = sum(earlier.values()), len(earlier)
    waiting = (job for job in jobs.numbers() if job % ranks == rank and job not in earlier)

    def done(tokens_under_way: int = 0) -> float:
        by_clock = workspace.wall_s / (recipe.minutes * 60 * recipe.capture_share) if recipe.minutes else 0
        return max(by_clock, (tokens + tokens_under_way * ranks) / recipe.answer_tokens)

    if earlier:
        monitor.say(f"{answers} answers were captured before")
    if (done() >= 1 and answers > jobs.held_out) or (job := next(waiting, None)) is None:
        return
    config = EngineConfig(
        model=plan.model,
        draft="off",  # a full batch leaves no rows to spare
        quantize=recipe.quantize,
        device=str(accelerator.device) if accelerator.device.type == "cuda" else "cpu",
        threads=plan.threads,
        kv_cache_gb=plan.kv_cache_gb,
        max_num_seqs=recipe.running_requests,
    )
    capture, full = Capture(build_engine(config), jobs, aux_layers, len(aux_layers) * hidden_size), False
    while True:
        # Held-out prompts come first, so however little time there is, go on until there is something to train on.
        while job is not None and len(capture.recordings) < recipe.running_requests:
            under_way = sum(len(recording.labels) for recording in capture.recordings.values())
            if (full or done(under_way) >= 1) and job >= 2 * jobs.held_out + ranks:
                job = None
                break
            capture.start(job)
            job = next(waiting, None)
        if not capture.recordings:
            break
        for finished, example in capture.step():
            tokens, answers = tokens + len(example.label_ids) * ranks, answers + ranks
            if shards.add(finished, example):
                if accelerator.is_main_process:
                    workspace.note()
                if not full and (full := shutil.disk_usage(shards.folder).free < SPARE_DISK_BYTES):
                    monitor.say(f"the disk of {shards.folder} is nearly full, so capture ends early")
        by_prompts = 0 if jobs.endless else answers / len(jobs.given)
        monitor.progress(f"capturing: {answers} answers, {tokens} tokens", min(1.0, max(done(), by_prompts)))
    shards.flush()


def split(shards: Shards, jobs: Jobs) -> tuple[list[Entry], list[Entry]]:
    """The answers to train on, and the held-out ones."""
    entries = shards.index()
    held_out = [entry for entry in entries if entry.job < jobs.held_out] or entries[:1]
    if len(entries) <= len(held_out):
        raise UserError("too few answers to train on: they need at least two tokens each")
    return entries[len(held_out) :], held_out
