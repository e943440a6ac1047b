"""Finding a model's files. Importing this does not import torch."""

from functools import cache
from pathlib import Path

from draftwood.spec.errors import UserError

SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
SKIPPED = ("*/*", "consolidated*")  # other copies of the same weights


def find(name_or_folder: str | Path, weights: bool = True) -> Path:
    """A local folder, downloaded first if the name is the hub's."""
    name, path = str(name_or_folder), Path(name_or_folder).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name} is a file; name the folder that holds config.json and the safetensors weights")
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"there is no folder {name!r}")
    return download(name, weights)


@cache
def download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    patterns = [*SMALL_FILES, "*.safetensors"] if weights else list(SMALL_FILES)
    try:
        if quiet := not weights or has_weights(name):
            disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=list(SKIPPED)))
    except Exception as error:  # each HTTP library has its own family of errors
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = f"it answered {status}; a gated model needs `hf auth login`" if status else type(error).__name__
        raise UserError(f"{name} is not a folder, and could not be fetched from the hub ({reason})") from None
    finally:
        if quiet:
            enable_progress_bars()


def has_weights(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:
        return False
    return isinstance(config, str) and any(Path(config).parent.glob("*.safetensors"))
