"""The first half of a round: fill the shards, until the prompts, the tokens, the minutes or the disk run out.

A run with more data than disk captures and trains in turns, and keeps only one round's shards and the held-out ones.
"""

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator

from draftwood.build_engine import build_engine
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.training.data.capture import Capture
from draftwood.training.data.jobs import Jobs
from draftwood.training.data.shards import Entry, Example, Shards
from draftwood.training.distill.disk import DiskBudget
from draftwood.training.distill.reporter import Reporter
from draftwood.training.distill.workspace import Workspace
from draftwood.training.recipe import DistillConfig

LEAST_ANSWERS = 4  # in each process, however little time or disk there is
HELD_OUT_ONE_IN = 6  # at most, since a slow target may answer few more prompts than the recipe holds out


@dataclass
class Collector:
    """Each process answers its own share of the jobs, with an engine of its own."""

    config: DistillConfig
    jobs: Jobs
    shards: Shards
    aux_layers: tuple[int, ...]
    hidden_size: int
    accelerator: Accelerator
    workspace: Workspace
    reporter: Reporter
    tokens: int = 0  # captured in all rounds, assuming that every process has captured as many as this one
    answers: int = 0

    def __post_init__(self) -> None:
        width = len(self.aux_layers) * self.hidden_size
        self.disk = DiskBudget.of(self.config, self.jobs, self.shards, width, self.hidden_size)
        self.reporter.say(str(self.disk))

    def current(self) -> tuple[list[Entry], list[Entry]]:
        """This round's entries to train on, captured first if need be, and the held-out ones."""
        workspace, facts = self.workspace, dict[str, Any]()
        if fresh := not workspace.record.get("captured"):
            facts["until"] = self._capture_round()
            facts["capture_cpu_s"] = workspace.cpu_s - workspace.record.get("training_cpu_s", 0)
            facts["capture_s"] = workspace.wall_s - workspace.record.get("training_s", 0)
        entries = self.shards.index()
        if not (kept := workspace.record.get("held_out")):
            count = sum(entry.job < self.jobs.held_out for entry in entries)
            if fresh:  # a version 1 run that is already training held out all of those
                count = min(count, len(entries) // HELD_OUT_ONE_IN)
            if len(kept := [entry.job for entry in entries[: max(1, count)]]) == len(entries):
                raise UserError("too few answers to train on: they need at least two tokens each")
        train, most = [e for e in entries if e.job not in kept], self.config.recipe.prompt_labels
        labels = {str(workspace.record.get("round", 1)): sum(min(most, entry.prompt_labels) for entry in train)}
        facts["prompt_labels"] = workspace.record.get("prompt_labels", {}) | labels  # by round
        workspace.note(captured=True, held_out=kept, **facts)
        return train, [e for e in entries if e.job in kept]

    def next_round(self, held_out: list[Entry]) -> None:
        """Call it once the trainer's checkpoint says that it is done with this round's shards."""
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            self.shards.retire(keep=held_out)
        self.workspace.reopen_capture(round=self.workspace.record.get("round", 1) + 1)
        self.accelerator.wait_for_everyone()

    def _capture_round(self) -> float:
        """Returns the share of the run that is over once this round has been trained on."""
        accelerator, threads = self.accelerator, torch.get_num_threads()
        torch.set_flush_denormal(False)  # training sets it, and the engine's results must not depend on the round
        self.shards.restart_clock()
        full = self._fill()
        gc.collect()  # the engine's weights and pages
        torch.cuda.empty_cache()
        torch.set_num_threads(threads)  # a CPU engine leaves torch with one
        accelerator.wait_for_everyone()
        self._count()
        votes = torch.tensor([float(full), self._done()], device=accelerator.device)
        any_full, done = accelerator.reduce(votes, "mean").tolist()
        if any_full and self.disk.kept:
            self.reporter.say(f"the disk of {self.shards.folder} is nearly full, so capture ends early")
        return min(done, 1.0) if any_full and not self.disk.kept else 1.0

    def _fill(self) -> bool:
        """Returns whether it was the disk that ran out."""
        rank, ranks = self.accelerator.process_index, self.accelerator.num_processes
        earlier, room_bytes = self._count(), (self.disk.shard_bytes - self.shards.size_bytes()) / ranks
        self.accelerator.wait_for_everyone()  # nobody writes until all have looked
        waiting = (job for job in self.jobs.numbers() if job % ranks == rank and job not in earlier)
        wanted = LEAST_ANSWERS - (len(self.shards.index()) - len(self.workspace.record.get("held_out", ()))) // ranks
        if earlier and "held_out" not in self.workspace.record:
            self.reporter.say(f"{len(earlier)} answers were captured before")
        if (job := next(waiting, None)) is None or (wanted <= 0 and self._spent() >= 1):
            return False
        capture = Capture(build_engine(self._engine_config()), self.jobs, self.aux_layers)
        while True:
            while job is not None and capture.has_room:
                spent = self._spent(capture.tokens_under_way * ranks) >= 1 or capture.bytes_under_way >= room_bytes
                if spent and len(capture.running) >= wanted:
                    break
                capture.start(job)
                job = next(waiting, None)
            if not capture.running or (self._by_clock() >= 1 and len(capture.worth_keeping) >= wanted):
                break
            self._keep(finished := list(capture.step()))
            wanted -= len(finished)
            room_bytes -= sum(example.nbytes for _, example in finished)
        self._keep(capture.stop())
        self.shards.flush()
        return job is not None and self._spent() < 1

    def _keep(self, finished: Iterable[tuple[int, Example]]) -> None:
        ranks = self.accelerator.num_processes
        for job, example in finished:
            self.tokens += len(example.label_ids) * ranks
            self.answers += ranks
            if self.shards.add(job, example):
                self.workspace.note()
        self.reporter.progress(f"capturing: {self.answers} answers, {self.tokens} tokens", min(1.0, self._done()))

    def _count(self) -> dict[int, int]:
        captured = self.shards.captured()
        self.tokens, self.answers = sum(captured.values()), len(captured)
        return captured

    def _by_clock(self) -> float:
        recipe, capture_s = self.config.recipe, self.workspace.wall_s - self.workspace.record.get("training_s", 0)
        return capture_s / (recipe.minutes * 60 * recipe.capture_share) if recipe.minutes else 0

    def _spent(self, tokens_under_way: int = 0) -> float:
        return max(self._by_clock(), (self.tokens + tokens_under_way) / self.config.recipe.answer_tokens)

    def _done(self) -> float:
        return max(self._spent(), 0 if self.jobs.endless else self.answers / len(self.jobs.prompt_lengths))

    def _engine_config(self) -> EngineConfig:
        config, device = self.config, self.accelerator.device
        return EngineConfig(
            model=config.model,
            generation_config="vllm",  # the recipe says how answers are sampled
            draft="off",  # a full batch leaves no rows to spare
            quantize=config.recipe.quantize,
            device=str(device) if device.type == "cuda" else "cpu",
            threads=config.threads,
            kv_cache_gb=config.kv_cache_gb,
            max_num_seqs=config.recipe.running_requests,
        )
