"""Which names an engine's weights and tokenizer come from. Importing this does not import torch."""

from pathlib import Path

from draftwood.spec.config import BUILT_IN_DRAFTS, EngineConfig, LoraModule
from draftwood.spec.errors import UserError
from draftwood.spec.utils.files import read_json
from draftwood.spec.utils.hub import TOKENIZER_FILES, at_revision, find

ADAPTER_CONFIG = "adapter_config.json"


def model_source(config: EngineConfig) -> str:
    return at_revision(config.model, config.revision)


def tokenizer_source(config: EngineConfig) -> str:
    return config.tokenizer or tokenizer_of(model_source(config), config.base_model)


def tokenizer_of(model: str, base_model: str | None = None) -> str:
    """A peft adapter that brings no tokenizer uses its base's."""
    if any((find(model, weights=False) / name).exists() for name in TOKENIZER_FILES):
        return model
    folder = model_folder(model)
    return (base_model or base_of(folder, model)) if is_adapter(folder) else model


def pin_commits(config: EngineConfig) -> None:
    """Fill `hub.commits`, which every engine and replica is given as it starts. It fetches only GGUF weights.

    A branch that moved would otherwise change the weights in mid-stream.
    """
    folder = find(model := model_source(config), weights=False)
    names = [tokenizer_source(config)]
    if is_adapter(folder):
        names.append(config.base_model or base_of(folder, model))
    if config.draft not in BUILT_IN_DRAFTS:
        names.append(config.draft)
    for name in names:
        find(name, weights=False)
    for module in config.lora_modules:
        lora_folder(module)


def lora_folder(module: LoraModule) -> Path:
    """Without its weights."""
    try:
        if is_adapter(folder := find(module.path, weights=False)):
            return folder
        last = last_folder_with(folder, [f"[!.]*/{ADAPTER_CONFIG}"])
        raise UserError(f"{module.path} has no {ADAPTER_CONFIG}" + (f"; name a folder such as {last}" if last else ""))
    except UserError as error:
        raise UserError(f"cannot find the adapter {module.name}: {error}") from None


def model_folder(name: str) -> Path:
    """A GGUF file, or the folder of a model or an adapter without its weights. Any other folder is refused."""
    folder = find(name, weights=False)
    if folder.is_file() or (folder / "config.json").is_file() or is_adapter(folder):
        return folder
    patterns = [f"{inside}/{file}" for inside in ("[!.]*", "snapshots/*") for file in ("config.json", ADAPTER_CONFIG)]
    if last := last_folder_with(folder, patterns):
        raise UserError(f"{name} holds no model of its own; name a folder in it, such as {last}")
    if file := min(folder.glob("*.gguf"), default=None):
        raise UserError(f"{name} has no config.json; name a GGUF file in it, such as {file}")
    if (folder / "card.json").is_file():
        raise UserError(f"{name} is a draft; name its target as the model, and pass this as --draft")
    raise UserError(f"{name} is not a model in transformers' format: it has no config.json")


def last_folder_with(folder: Path, patterns: list[str]) -> Path | None:
    """The last of the inner folders that hold a matching file, where checkpoint-100 comes after checkpoint-50."""
    inner = (file.parent for pattern in patterns for file in folder.glob(pattern))
    return max(inner, key=lambda path: (len(path.name), path.name), default=None)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def base_of(folder: Path, name: str) -> str:
    settings = read_json(folder / ADAPTER_CONFIG)
    if not isinstance(base := settings.get("base_model_name_or_path"), str) or not base:
        raise UserError(f"the adapter {name} does not name a base model; name one with --base-model")
    try:
        find(base := at_revision(base, settings.get("revision")), weights=False)
    except UserError as error:
        raise UserError(f"cannot find the base of the adapter {name} (--base-model names another): {error}") from None
    return base
