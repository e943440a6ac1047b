"""Capture and train in turns, so that the disk holds only one round's shards and the held-out ones.

The workspace's record says where a killed run stood: `round`, whether it was `captured`, and the share of the run that
is done `until` its end. A record with none of these but `captured` is of a run with one round.
"""

from draftwood.training.data.collect import Collector, count_held_out
from draftwood.training.data.shards import Entry
from draftwood.training.trainer import Trainer


class Rounds:
    def __init__(self, collector: Collector) -> None:
        self.collector, self.workspace, self.shards = collector, collector.workspace, collector.shards

    def current(self) -> tuple[list[Entry], list[Entry]]:
        """This round's entries to train on, captured first if need be, and the held-out ones."""
        workspace, facts = self.workspace, {}
        if fresh := not workspace.record.get("captured"):
            facts["until"] = self.collector.capture_round()
            facts["capture_cpu_s"] = workspace.cpu_s - workspace.record.get("training_cpu_s", 0)
            facts["capture_s"] = workspace.wall_s - workspace.record.get("training_s", 0)
        entries = self.shards.index()
        if not (kept := workspace.record.get("held_out")):
            # A run that was training before the held-out share had a cap keeps the answers that it has measured on.
            kept = [entry.job for entry in entries[: count_held_out(entries, self.collector.jobs, capped=fresh)]]
        workspace.note(captured=True, held_out=kept, **facts)
        return [e for e in entries if e.job not in kept], [e for e in entries if e.job in kept]

    def train(self, trainer: Trainer, learning_rate: float) -> None:
        """From the current round to the last."""
        workspace, accelerator = self.workspace, self.collector.accelerator
        while True:
            entries, held_out = self.current()
            number, until = workspace.record.get("round", 1), workspace.record.get("until", 1.0)
            heading = "" if (number, until) == (1, 1) else f"round {number}: "
            tokens = sum(entry.answer_tokens for entry in entries)
            self.collector.monitor.say(f"{heading}training on {len(entries)} answers of {tokens} tokens in all")
            trainer.run(entries, held_out, learning_rate, until)
            if until >= 1:
                return
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                self.shards.retire(keep=held_out)  # the trainer's checkpoint says that it is done with the rest
            workspace.note(
                round=number + 1,
                captured=False,
                training_s=workspace.wall_s - workspace.record["capture_s"],
                training_cpu_s=workspace.cpu_s - workspace.record["capture_cpu_s"],
            )
            accelerator.wait_for_everyone()
