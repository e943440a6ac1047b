"""One distillation, from prompts to a draft with its card."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from draftwood.drafts.files.card import CARD_FILE, DraftCard, shipped_drafts
from draftwood.drafts.files.trained_prompts import read_digests, write_digests
from draftwood.drafts.loader import default_trainable, read_trainable
from draftwood.drafts.trainable import TrainableDraft
from draftwood.spec.datasets.prompts import read_conversations
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.spec.utils.folders import require_empty
from draftwood.spec.utils.hub import find
from draftwood.training.data.jobs import Jobs
from draftwood.training.data.migration import prompts_digest
from draftwood.training.data.shards import SOURCE_FILE, Entry, Shards, answer_tokens, identify
from draftwood.training.distill.collect import Collector
from draftwood.training.distill.reporter import Reporter
from draftwood.training.distill.traffic import LearnedTraffic
from draftwood.training.distill.verdict import compare_with_auto
from draftwood.training.distill.workspace import Workspace
from draftwood.training.fitting.judge import Score, judge
from draftwood.training.fitting.trainer import Trainer, start_accelerator
from draftwood.training.learning.folder import LEARN_FILE, LearnFolder
from draftwood.training.recipe import DistillConfig
from draftwood.training.start.donor import Donor, load_model
from draftwood.training.start.student import Statistics, Student, reference_to

GRAFT_SHARE = 0.5  # of the minutes that capture leaves, at most
MEASUREMENTS = 10


def distill(config: DistillConfig, started: float) -> None:
    """Under `accelerate launch` or `torchrun`, every process calls this. The minutes count from `started`."""
    workspace = Workspace(config.out, started)
    if config.data and not (config.data / SOURCE_FILE).exists():
        require_empty(config.data, "--data")
    accelerator = start_accelerator(config.device, config.threads, config.recipe.cpu_bfloat16)
    with Reporter(accelerator.is_main_process) as reporter:
        Distillation(config, workspace, accelerator, reporter).run()
    # If the wrapped model outlived the process group, freeing it would join gloo's threads while they wait for the GIL.
    accelerator.free_memory()
    accelerator.end_training()


class Distillation:
    def __init__(
        self, config: DistillConfig, workspace: Workspace, accelerator: Accelerator, reporter: Reporter
    ) -> None:
        self.config, self.workspace, self.accelerator, self.reporter = config, workspace, accelerator, reporter
        learned = config.prompts and (config.prompts / LEARN_FILE).is_file() and LearnFolder(config.prompts)
        given = read_conversations(config.prompts, config.encoding) if config.prompts and not learned else []
        self.target, self.recipe = Checkpoint.open(config.model), config.recipe
        self.target.check_gives_states()
        self.traffic = LearnedTraffic(learned, self.target, reporter.warn) if learned else None
        given = self.traffic.conversations if self.traffic else given
        self.jobs = Jobs(given, Tokenizer.load(config.model, config.chat_template), self.recipe, config.use_answers)
        self.jobs.check(config.model, self.target.architecture.vocab_size)
        self.shards = Shards(config.data or workspace.data)
        source = config.init or ("auto" if config.lora else None)
        self.init = self._settled(self._read_init(source)) if source else None
        if self.recipe.update_mb and (
            config.lora or not (self.init and reference_to(self.init.name).startswith("shipped:"))
        ):
            raise UserError("update_mb needs a shipped draft as --init, and does not go with --lora")
        self.aux_layers = self.init.aux_layers if self.init else default_trainable().default_aux_layers(self.target)

    def _read_init(self, source: str) -> TrainableDraft:
        """`auto` is the newest shipped draft, except in a run that started from an older one."""
        if source != "auto":
            return read_trainable(source, self.target)
        if not (folders := shipped_drafts(self.target)):
            raise UserError(f"no draft ships for {self.target.name}; name the draft to start from with --init")
        started = self.workspace.has_work and self.workspace.record.get("settings", {}).get("init")
        drafts = [read_trainable(folder, self.target) for folder in (folders if started else folders[:1])]
        return next((draft for draft in drafts if draft.digest == started), drafts[0])

    def _settled(self, init: TrainableDraft) -> TrainableDraft:
        """A run that has started keeps the layers that its shards hold."""
        started = self.workspace.record.get("settings", {})
        if started.get("init") == init.digest and self.workspace.has_work:
            return init.reading(tuple(started["taps"]))
        return init.settled(lambda: load_model(self.target, self.accelerator.device))

    def run(self) -> None:
        config, workspace, recipe, target = self.config, self.workspace, self.recipe, self.target
        prompts = prompts_digest(self.jobs, self.shards)
        source = identify(target) | {"adapter": target.name if target.adapted else None, "prompts": prompts}
        source |= {"taps": list(self.aux_layers), "seed": recipe.seed, "label_tokens": recipe.label_tokens}
        settings = source | vars(recipe) | {"init": self.init and self.init.digest, "lora": config.lora}
        with workspace.held(settings, self.accelerator.is_main_process):
            if self.accelerator.is_main_process:
                self.shards.claim(source)
                if self.traffic:
                    self.traffic.copy_to(self.shards, self.jobs, source)
                if config.wandb:
                    self.reporter.connect(config.wandb, config.out, vars(recipe) | {"model": target.name})
            self.accelerator.wait_for_everyone()
            workspace.reload()
            hidden_size, shared = target.architecture.hidden_size, (self.accelerator, workspace, self.reporter)
            collector = Collector(config, self.jobs, self.shards, self.aux_layers, hidden_size, *shared)
            # The donor's model is fetched first, so that a fault comes before any capture.
            donor = None if self.init or workspace.checkpoint.exists() else Donor(target, recipe, self.reporter.warn)
            entries, held_out = collector.current()
            base = self.init or self._graft(donor, entries, held_out)
            data = Statistics.of(entries or held_out, target, recipe)
            data = Statistics(data.sample, *(workspace.load(workspace.statistics) or data[1:]))
            workspace.save(workspace.statistics, data[1:])
            student = Student(target, base, recipe, data, self.accelerator.device, config.lora)
            trainer = student.trainer(self.accelerator)
            before, after = self._train(collector, student, trainer)
            if base and after.chain_tokens < before.chain_tokens:
                self.reporter.say("training lowered held-out acceptance, so the result keeps its starting weights")
                trainer.move_back(1)
                after = before
            if self.accelerator.is_main_process:
                self._finish(student, trainer, held_out, after.summary() | {"before": before.summary()})

    def _graft(self, donor: Donor | None, entries: list[Entry], held_out: list[Entry]) -> TrainableDraft | None:
        """The graft to start from, if one wins. It is saved, so that other processes and later attempts read it."""
        workspace, card = self.workspace, self.workspace.graft / CARD_FILE
        if self.accelerator.is_main_process and donor and donor.draft and not card.exists():
            self.reporter.say(f"grafting the draft of {donor.model.name}")
            budget_s = GRAFT_SHARE * ((self.recipe.minutes * 60 or math.inf) - workspace.wall_s)
            folder = workspace.cleared(workspace.graft)
            self.reporter.say(donor.graft(entries, held_out, self.accelerator.device, folder, budget_s))
            workspace.note()
        self.accelerator.wait_for_everyone()
        return read_trainable(workspace.graft) if card.exists() else None

    def _train(self, collector: Collector, student: Student, trainer: Trainer) -> tuple[Score, Score]:
        """From the current round to the last. Returns the held-out scores before any training, and after."""
        workspace, recipe, reporter = self.workspace, self.recipe, self.reporter
        _, held_out = collector.current()

        def measure() -> Score:
            score = judge(
                held_out, student.guesser._replace(scored=recipe.vocabulary + recipe.sampled_tokens), lookup=False
            )
            reporter.record(trainer.step, acceptance=score.by_depth)
            shares = " ".join(f"{share:.1%}" for share in score.by_depth)
            chain = f"{score.chain_tokens:.2f} tokens a step with a chain"
            reporter.say(f"step {trainer.step}: held-out acceptance by depth {shares}, or {chain}")
            return score

        start_s, before = time.monotonic(), (latest := measure())
        saved_s = time.monotonic()
        ending_s = 4 * (saved_s - start_s) + 1  # for the last measurements, and the writing of the draft
        if state := workspace.load(workspace.checkpoint):
            trainer.load_state_dict(state)
            reporter.say(f"resuming training at step {trainer.step}")
            if workspace.record.get("extended"):
                trainer.start_schedule()
        while True:
            entries, _ = collector.current()
            number, until = workspace.record.get("round", 1), workspace.record.get("until", 1.0)
            heading = "" if (number, until) == (1, 1) else f"round {number}: "
            tokens, measured = answer_tokens(entries), trainer.done
            reporter.say(f"{heading}training on {len(entries)} answers of {tokens} tokens in all")
            budget_s = until * (recipe.minutes * 60 or math.inf) * 0.995 - workspace.wall_s - ending_s
            for losses in trainer.steps(entries, until, budget_s):
                reporter.record(trainer.step, loss=losses)
                if int(measured * MEASUREMENTS) < int(trainer.done * MEASUREMENTS) < MEASUREMENTS:
                    latest, measured = measure(), trainer.done
                status = f"training: loss {losses[0]:.2f}, held-out acceptance {latest.by_depth[0]:.1%}"
                reporter.progress(status, trainer.done)
                if time.monotonic() - saved_s >= recipe.checkpoint_s:
                    workspace.save(workspace.checkpoint, trainer.state_dict(), extended=False)
                    saved_s = time.monotonic()
            workspace.save(workspace.checkpoint, trainer.state_dict(), extended=False)
            if until >= 1:
                return before, measure()
            collector.next_round(held_out)

    def _finish(self, student: Student, trainer: Trainer, held_out: list[Entry], acceptance: dict[str, Any]) -> None:
        config, workspace, record = self.config, self.workspace, self.workspace.record
        kept = {entry.job for entry in held_out}
        trained = {job: tokens for job, tokens in self.shards.captured().items() if job not in kept}
        facts = {
            "data": {
                "prompts": config.prompts.name if config.prompts else "written by the target",
                "answers": "the file's own, where it has them" if config.use_answers else "written by the target",
                "answer_count": len(trained),
                "answer_tokens": sum(trained.values()),
                "prompt_tokens": sum(record.get("prompt_labels", {}).values()),
                "capture_cpu_s": round(self.shards.cpu_s()),
            },
            "run": {
                "steps": trainer.step,
                "rounds": record.get("round", 1),
                "trained_tokens": trainer.tokens,
                "device": torch.cuda.get_device_name() if self.accelerator.device.type == "cuda" else "cpu",
                "processes": self.accelerator.num_processes,
                "threads": torch.get_num_threads(),
                "wall_s": round(workspace.wall_s),
                "training_cpu_s": round(workspace.cpu_s - record["capture_cpu_s"]),
            },
            "lineage": lineage_of(ancestor := self.init or self._donor_of(student)),
            "acceptance": acceptance | {"held_out_answers": len(held_out), "lookup": judge(held_out, None).summary()},
        }
        card = student.save(folder := workspace.cleared(workspace.result), "distill", facts, config.lora)
        verdict = compare_with_auto(student, held_out, self.accelerator.device)
        self.reporter.keep(folder, card)
        digests = {digest for job in trained for digest in self.jobs.prompt_digests.get(job, ())}
        inherited = ancestor and read_digests(find(ancestor.name, weights=False))
        write_digests(folder, digests | (inherited or set()))  # after the upload, so that these stay off W&B
        if verdict.fails:
            raise UserError(
                f"{verdict.words}. It is in {folder}; repeat the command with more --minutes to carry it on"
            )
        workspace.finish()
        (self.reporter.warn if verdict.doubtful else self.reporter.say)(verdict.words)
        self.reporter.say(f"done; serve it with: draftwood serve {config.model} --draft {config.out}")

    def _donor_of(self, student: Student) -> TrainableDraft | None:
        return default_trainable().find_donor(self.recipe.donor, self.target) if "donor" in student.start.card else None


def lineage_of(base: TrainableDraft | None) -> list[DraftCard]:
    """The cards of the drafts that a new one comes from, the oldest first."""
    if base is None:
        return []
    card = {
        key: value for key, value in base.card.items() if key not in ("lineage", "format_version", "base", "parent")
    }
    return [*base.card.get("lineage", []), {"name": Path(base.name).name, "digest": base.digest, **card}]
