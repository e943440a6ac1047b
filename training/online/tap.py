"""Learning's side of the engine's process. Whatever fails here is reported, and serving goes on."""

import time
from collections import deque
from collections.abc import Callable

from draftwood.drafts.draft_model import ModelDrafter
from draftwood.drafts.eagle3.checkpoint import target_fingerprint
from draftwood.drafts.eagle3.config import default_aux_layers
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.head_drafter import HeadDrafter
from draftwood.spec.engine import Engine
from draftwood.spec.errors import UserError
from draftwood.spec.outputs import Step
from draftwood.spec.scheduling.request import Request
from draftwood.training.online import general
from draftwood.training.online.buffer import Buffer
from draftwood.training.online.folder import LearnFolder
from draftwood.training.online.problems import describe
from draftwood.training.online.recorder import Recorder
from draftwood.training.online.settings import LearnConfig
from draftwood.training.online.writer import Writer

QUIET_S = 1.0  # before the engine writes general text
RETRY_S = 60.0  # after a failure, which is also how often one is reported


class TrafficTap:
    """The server's `Tap`."""

    def __init__(self, config: LearnConfig, engine: Engine) -> None:
        drafters, shape = {each.name: each for each in engine.drafter_set.drafters}, engine.model.architecture
        head = drafters.get(HeadDrafter.name)
        if ModelDrafter.name in drafters or (head and not isinstance(getattr(head, "model", None), Eagle3Model)):
            raise UserError("--learn trains an EAGLE-3 head, so --draft must be one; --draft lookup starts a new one")
        engine.model.checkpoint.check_gives_states()
        self._aux_layers = head.aux_layers if head else default_aux_layers(shape.layers)
        self._width = len(self._aux_layers) * shape.hidden_size
        self._config, self._engine, self._folder = config, engine, LearnFolder(config.folder)
        target = engine.model.checkpoint
        self._folder.claim({"weights": target_fingerprint(target), "layers": list(self._aux_layers)})
        self._problems: deque[str] = deque()
        self._failed_at_s = -RETRY_S
        self.writer = Writer(Buffer(self._folder, int(config.max_mb * 2**20)), self._fail)
        self._recorder = Recorder(self._aux_layers, self._width, general.RECIPE.label_tokens, self._fail)
        engine.observers.append(self._recorder)

    def admit(self, request: Request) -> Request:
        return self._recorder.admit(request, self.writer.unwritten_bytes)

    def after_step(self, step: Step) -> None:
        self._recorder.take_labels(step.outputs)
        try:
            for request, recording in self._recorder.take_finished(self._engine.sequences):
                self.writer.put(request.prompt, recording)
        except Exception as error:
            self._fail(error)

    def use_idle_time(self, message_arrives: Callable[[float], bool]) -> None:
        if message_arrives(QUIET_S) or self._is_resting():
            return
        folder, answers = self._folder, self._config.general_answers
        try:
            if len(general.written_jobs(folder)) < answers:
                general.write_general_text(
                    self._engine, folder, answers, self._aux_layers, self._width, lambda: message_arrives(0)
                )
        except Exception as error:
            self._fail(error)

    def take_problems(self) -> list[str]:
        return [self._problems.popleft() for _ in range(len(self._problems))]

    def _is_resting(self) -> bool:
        return time.monotonic() < self._failed_at_s + RETRY_S

    def _fail(self, error: Exception) -> None:
        if not self._is_resting():
            self._failed_at_s = time.monotonic()
            self._problems.append(f"cannot record: {describe(error)}")
