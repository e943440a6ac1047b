"""Every setting of a distillation, and the presets that choose them. Importing this does not import torch."""

import math
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args, get_origin

from draftwood.spec.config import CHOICES
from draftwood.spec.errors import UserError
from draftwood.spec.scheduling.request import MAX_LOGPROBS
from draftwood.spec.utils.text_files import read_text

FORMAT_VERSION = 1
PRESETS = ("cpu", "gpu")
MAY_BE_ZERO = (
    *("minutes", "temperatures", "weight_decay", "seed", "checkpoint_s", "state_weight"),
    *("prompt_labels", "graft_rank", "init_label_temperature", "update_mb"),
)
AT_MOST = {"capture_share": 0.95, "depth_share": 1, "label_tokens": MAX_LOGPROBS, "temperatures": 100}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    minutes: float = 0  # for the whole run; 0 leaves only `answer_tokens` and `epochs` to end it
    seed: int = 0

    capture_share: float = 0.5  # of the minutes
    answer_tokens: int = 4_000_000  # capture stops here
    max_answer_tokens: int = 160
    max_positions: int = 2048  # of a prompt and its answer; longer prompts lose their middle
    temperatures: tuple[float, ...] = (0.0, 0.0, 0.7)  # answers take these in turn
    write_prompts: bool = False  # when the given prompts run out, the target writes more
    held_out_prompts: int = 32  # at most a tenth of the prompts
    label_tokens: int = 16
    prompt_labels: int = 0  # how many of each prompt's last tokens are trained on too, never the template's opening
    quantize: str = "none"  # the target's weights
    running_requests: int = 48
    disk_gb: float = 50  # for shards at once; more data is captured and trained on in rounds

    donor: str = "auto"  # the draft to graft where there is no --init: auto, none, or a draft's folder or hub name

    epochs: float = 4  # training stops here
    batch_tokens: int = 1280  # answer tokens in a step, in each process; down to 512 where there is little data
    batch_rows: int = 65_536  # a step ends early at this many tokens with the prompts', which bounds its memory
    optimizer: str = "shampoo"
    learning_rate: float = 0.004
    init_learning_rate: float = 0.0005  # in its place when a trained draft is continued
    lora_learning_rate: float = 0.01
    lora_rank: int = 32
    graft_learning_rate: float = 0.003
    graft_rank: int = 32  # of the change to a grafted layer's matrices; 0 trains them whole
    weight_decay: float = 0.15
    label_temperature: float = 0.5
    init_label_temperature: float = 0  # in its place when a trained draft is continued; 0 is that draft's own
    unroll: tuple[int, ...] = (2, 2, 3)  # depths trained in each equal share of the run
    depth_weight: float = 0.7  # of each depth's loss against the one above
    depth_share: float = 0.6  # of a depth's chains that go on to the next; those that would be reached go first
    state_weight: float = 10  # of a new head's second loss, for imitating the target's last auxiliary state
    vocabulary: int = 3072  # frequent tokens in the softmax, beside those in the batch
    sampled_tokens: int = 1024  # about how many rarer ones join them, to stand for all that serving scores
    rope_theta: float = 1e7  # high, so that half of each key hardly turns and can match content at any distance
    mlp_share: float = 0.5  # of the target's width; little data cannot fill more, and less trains and drafts sooner
    structured_start: bool = True
    cpu_bfloat16: bool = False  # quicker on a CPU with AVX512-BF16 or AMX, and much slower on others
    checkpoint_s: float = 60
    update_mb: float = 0  # store the result as its change to the shipped --init draft, rounded to fit this size

    def __post_init__(self) -> None:
        for name, choices in {"quantize": CHOICES["quantize"], "optimizer": ("muon", "shampoo")}.items():
            if getattr(self, name) not in choices:
                raise UserError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for field in fields(self):
            name, value, listed = field.name, getattr(self, field.name), get_origin(field.type) is tuple
            if listed and not (isinstance(value, tuple) and value):
                raise UserError(f"{name} must be a list with at least one number, not {value!r}")
            for item in value if listed else [value]:
                _check(name, item, get_args(field.type)[0] if listed else field.type)
        if not 2 < self.max_answer_tokens <= self.max_positions - 8:
            raise UserError("max_answer_tokens must be above 2, and leave room for a prompt within max_positions")


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    """What one `draftwood distill` was asked to do."""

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


def _check(name: str, value: Any, kind: Any) -> None:
    if type(value) is not kind and not (kind is float and type(value) is int):
        raise UserError(f"{name} must be of type {kind.__name__}, not {value!r}")
    if kind in (int, float):
        if not (0 <= value < math.inf if name in MAY_BE_ZERO else 0 < value < math.inf):
            raise UserError(f"{name} must be {'0 or more' if name in MAY_BE_ZERO else 'above 0'}, not {value}")
        if value > AT_MOST.get(name, math.inf):
            raise UserError(f"{name} must be at most {AT_MOST[name]}, not {value}")


def load_recipe(preset: str, changes: Iterable[str] = ()) -> Recipe:
    """`preset` is a preset's name or a TOML file. Each change is `name=value`."""
    source = Path(str(files("draftwood.configs") / f"distill-{preset}.toml") if preset in PRESETS else preset)
    if not source.expanduser().exists():
        raise UserError(f"the preset {preset} is not {', '.join(PRESETS)} or a file")
    try:
        written = tomllib.loads(read_text(source, "utf-8" if preset in PRESETS else None))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{preset} is not valid TOML: {error}") from None
    settings = {name.replace("-", "_"): value for name, value in written.items()}
    if len(settings) < len(written):
        raise UserError(f"{preset} has one setting twice, spelled with - and with _")
    if (version := settings.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION or version is True:
        raise UserError(f"{preset} has format version {version}, and this draftwood reads up to {FORMAT_VERSION}")
    for change in changes:
        name, _, text = (part.strip() for part in change.partition("="))
        name = name.replace("-", "_")
        try:
            settings[name] = tomllib.loads(f"value = {text}")["value"]
        except ValueError:
            settings[name] = text
    if unknown := settings.keys() - {field.name for field in fields(Recipe)}:
        raise UserError(f"a recipe has no setting named {min(unknown)!r}")
    values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}
    return Recipe(**values)
