"""Learning's side of the engine's process. It never waits. Whatever fails here is reported, and serving goes on."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from torch import Tensor

from draftwood.drafts.files.card import shipped_draft
from draftwood.drafts.loader import default_trainable, read_trainable
from draftwood.drafts.trainable import TrainableDraft
from draftwood.spec.engine import Engine
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.outputs import Logprobs, Step
from draftwood.spec.scheduling.request import Request
from draftwood.spec.speculation.drafter import Commit, Observer
from draftwood.training.data.recorder import Recorder, Recording
from draftwood.training.data.shards import identify, read_example
from draftwood.training.learning.buffer import Buffer, read_recordings
from draftwood.training.learning.folder import LearnFolder
from draftwood.training.learning.general import RECIPE, write_general_text
from draftwood.training.learning.problems import describe
from draftwood.training.learning.settings import LearnConfig
from draftwood.verify_kernels.batch import PAGE_TOKENS

PROMPT_TOKENS, ANSWER_TOKENS = 512, 256  # kept of a request: the prompt's last, and the completion's first
MAX_HELD_BYTES = 192 << 20  # by requests that are running, or waiting for the disk
QUIET_S = 1.0  # before the engine writes general text
LOGPROB_DRIFT = 0.05  # on average; a model that is nearer than this would have recorded much the same
RETRY_S = 60.0  # after a failure, which is also how often one is reported


def first_draft(config: LearnConfig, target: Checkpoint) -> TrainableDraft | None:
    """What the first version starts from."""
    source = {"auto": shipped_draft(target), "lookup": None}.get(config.engine.draft, config.engine.draft)
    try:
        return read_trainable(source, target) if source else None
    except UserError as error:
        raise UserError(f"--learn cannot train this draft: {error}; --draft lookup starts a new one") from None


def recorded_from(engine: Engine, folder: LearnFolder, aux_layers: list[int]) -> bool:
    """Whether the model gives a recording's logprobs. Early folders have nothing else to tell their adapter by."""
    target, whole = engine.model.checkpoint, min(PROMPT_TOKENS - PAGE_TOKENS, engine.info.max_model_len)
    for side in (*folder.general, *folder.traffic):
        for entry, tokens in read_recordings(side, target, aux_layers, lambda _: None):
            if len(tokens) < whole:
                labels = read_example(entry).label_logprobs.float()
                [output] = engine.run(
                    [Request(id="check", prompt=tokens, max_tokens=0, prompt_logprobs=len(labels[0]))]
                )
                scored = (output.prompt_logprobs or [])[-len(labels) :]
                own = labels.new_tensor([[logprob for _, logprob in each.top] for each in scored])
                return own.shape != labels.shape or bool((own - labels).abs().mean() < LOGPROB_DRIFT)
    return True


class TrafficTap(Observer):
    """The server's `Tap`."""

    name = "recorder"

    def __init__(self, config: LearnConfig, engine: Engine) -> None:
        target = engine.model.checkpoint
        target.check_gives_states()
        read_layers = next((each.aux_layers for each in engine.drafter_set.drafters if each.aux_layers), ())
        if not first_draft(config, target) and read_layers:
            raise UserError(
                "--learn cannot train the draft that this model comes with; --draft lookup starts a new one"
            )
        self.aux_layers = read_layers or default_trainable().default_aux_layers(target)
        self._config, self._engine, self._folder = config, engine, LearnFolder(config.folder)
        unnamed = (earlier := self._folder.source()) and "adapter_weights" not in earlier
        if unnamed and target.adapted and not recorded_from(engine, self._folder, earlier["layers"]):
            raise UserError(
                f"{config.folder} was recorded with other adapter weights, or another --quantize; give --learn "
                "another folder"
            )
        self._folder.claim(identify(target) | {"layers": list(self.aux_layers)}, target.name)
        self._recorder = Recorder(self.aux_layers, len(self.aux_layers) * target.architecture.hidden_size)
        self._buffer, self._writer = Buffer(self._folder, int(config.max_mb * 2**20)), ThreadPoolExecutor(1, "recorder")
        self._taken_bytes = self._freed_bytes = 0  # each has one thread that adds to it, so they need no lock
        self._problems: deque[str] = deque()
        self._failed_at_s, self._broken = -RETRY_S, False
        engine.observers.append(self)

    @property
    def held_bytes(self) -> int:
        return self._taken_bytes - self._freed_bytes

    def admit(self, request: Request) -> Request:
        """Start recording the request. A salted one is skipped: a draft trained on it could leak its text by timing."""
        if self._broken or request.cache_salt is not None or request.resumed or request.max_tokens < 2:
            return request
        offset = max(0, len(request.prompt) - PROMPT_TOKENS + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        rows = len(request.prompt) - offset + min(request.max_tokens, ANSWER_TOKENS)
        if self.held_bytes + (size_bytes := 2 * rows * self._recorder.width) > MAX_HELD_BYTES:
            return request
        self._recorder.start(request, len(request.prompt), offset, rows)
        self._taken_bytes += size_bytes
        return replace(request, logprobs=max(request.logprobs or 0, RECIPE.label_tokens))

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        try:
            if not self._broken:
                self._recorder.commit(commits, states)
        except Exception as error:  # it would end the engine
            self._broken = True
            self._fail(error)

    def after_step(self, step: Step) -> None:
        recordings = self._recorder.recordings
        for output in step.outputs:
            if recording := recordings.get(output.request_id):
                self._recorder.add_labels(output)
                asked = recording.request.logprobs  # the client gets only the logprobs that it asked for
                kept = [] if asked is None else output.logprobs
                output.logprobs = [Logprobs(each.logprob, each.top[:asked]) for each in kept]
        try:
            # Aborted requests are kept too, since a stop string ends a request by aborting it.
            for name in [name for name in recordings if name not in self._engine.sequences]:
                self._writer.submit(self._write, self._recorder.finish(name))
        except Exception as error:
            self._fail(error)

    def use_idle_time(self, message_arrives: Callable[[float], bool]) -> None:
        if message_arrives(QUIET_S) or self._is_resting():
            return
        try:
            answers = self._config.general_answers
            write_general_text(self._engine, self._folder, answers, self.aux_layers, lambda: message_arrives(0))
        except Exception as error:
            self._fail(error)

    def take_problems(self) -> list[str]:
        return [self._problems.popleft() for _ in range(len(self._problems))]

    def _write(self, recording: Recording) -> None:
        """On the writer's thread, so that no step waits for the disk."""
        try:
            if not self._broken and (example := recording.example(RECIPE.label_tokens)):
                self._buffer.add(recording.request.prompt, example)
        except Exception as error:
            self._fail(error)
        self._freed_bytes += recording.features.nbytes

    def _is_resting(self) -> bool:
        return time.monotonic() < self._failed_at_s + RETRY_S

    def _fail(self, error: Exception) -> None:
        if not self._is_resting():
            self._failed_at_s = time.monotonic()
            self._problems.append(f"cannot record: {describe(error)}")
