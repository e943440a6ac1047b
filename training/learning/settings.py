"""What learning while serving was asked to do, and when a round is due. Importing this does not import torch."""

import math
import re
import time
from dataclasses import dataclass
from pathlib import Path

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.training.learning.folder import LearnFolder, recordings_in

LEAST_TRAIN, LEAST_HELD_OUT = 16, 4  # requests, for a round
LEAST_NEW_SHARE = 0.25  # of the buffer, so that a large one is not trained on again for a few requests more
LULL_S, LULL_NEW, LULL_NEW_SHARE = 30, 4, 0.1  # after that long with no request, fewer will do: more may not come


@dataclass(frozen=True, kw_only=True)
class LearnConfig:
    folder: Path
    engine: EngineConfig  # its draft is what the first version starts from
    max_mb: float = 1024  # of recorded traffic
    device: str = "cpu"
    general_answers: int = 64

    def __post_init__(self) -> None:
        if not 0 < self.max_mb < math.inf:
            raise UserError(f"learn_max_mb must be above 0, not {self.max_mb}")
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise UserError(f"learn_device must be cpu, cuda or cuda:N, not {self.device!r}")
        if self.engine.draft == "off":
            raise UserError("--learn trains a draft, so it cannot go with --draft off")


def round_is_due(config: LearnConfig) -> bool:
    folder = LearnFolder(config.folder)
    (train, held_out), last_round = map(recordings_in, folder.traffic), folder.last_round()
    new = sum(int(path.stem) > last_round for path in train)
    has_general = sum(len(recordings_in(side)) for side in folder.general) >= config.general_answers
    if not has_general or len(train) < LEAST_TRAIN or len(held_out) < LEAST_HELD_OUT:
        return False
    if time.time() - int(train[-1].stem) / 1e6 >= LULL_S:  # a recording is named by its time
        return new >= max(LULL_NEW, LULL_NEW_SHARE * len(train))
    return new >= max(LEAST_TRAIN, LEAST_NEW_SHARE * len(train))
