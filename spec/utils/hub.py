"""Finding a model's files, in a folder or on the hub. Importing this does not import torch."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from draftwood.spec.config import DEFAULT_MODEL
from draftwood.spec.errors import UserError
from draftwood.spec.utils.gguf_file import PART, is_gguf, parts_of

SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model", "mask_embedding.pt")
SAFETENSORS = ("*.safetensors",)
PICKLES = ("pytorch_model*.bin", "adapter_model.bin")
# Other copies of the same weights lie in subfolders. The pattern spares `additional_chat_templates/*.jinja`.
SKIPPED = ("*/*.json", "*/*.safetensors", "*/*.bin", "consolidated*")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# A folder with none of these stands for a GGUF file, if it has any.
NOT_FOR_GGUF = (*TOKENIZER_FILES, *SAFETENSORS, "adapter_config.json", "card.json")
BESIDE_GGUF = re.compile(r"(^|/)([^/]*(mmproj|imatrix)|(mtp|dflash|dspark|eagle3)-)[^/]*$")  # files that are no model
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's

# The commit that each hub name first resolved to. It holds for the life of the process, and a server passes it on to
# the engines that it starts, so that none of them loads other weights.
commits: dict[str, str] = {}


def find(name_or_folder: str | Path, weights: bool = True, pickles: bool = False) -> Path:
    """A local folder, downloaded first if the name is the hub's: `org/name` or `org/name@revision`.

    For a GGUF model it is the file, whatever `weights` says, since the config and the tokenizer are in there too.
    `name:Q4_K_M` or `name:file.gguf` chooses among several. With `pickles`, weights are fetched as
    `.bin` files where there are no safetensors.
    """
    name, path = str(name_or_folder), Path(name_or_folder).expanduser()
    if is_gguf(path):
        return path
    place, tag = (name, "") if path.exists() else without_tag(name)
    if place and (folder := Path(place).expanduser()).is_dir():
        files = (file.relative_to(folder).as_posix() for file in folder.glob("**/*.gguf" if tag else "*.gguf"))
        file = choose_gguf(place, files, tag, ()) if tag or may_be_gguf(folder) else None
        return folder / file if file else folder
    check_hub_name(name, path)
    folder = snapshot(place, commits.get(name) or commit_of_config(place), SMALL_FILES)
    commit = commits.setdefault(name, folder.name)
    if (tag or may_be_gguf(folder)) and (file := choose_gguf(place, listing(place, folder), tag, DEFAULT_TAGS)):
        parts = parts_of(file)
        snapshot(place, commit, tuple(map(glob.escape, parts)), quiet=all((folder / part).exists() for part in parts))
        if not (folder / file).exists():
            raise UserError(f"{file} of {place} could not be fetched from the hub")
        return folder / file
    if weights:
        snapshot(name, commit, SAFETENSORS, quiet=any(folder.glob("*.safetensors")))
        if pickles and not any(folder.glob("*.safetensors")):
            snapshot(name, commit, PICKLES, quiet=any(folder.glob("*.bin")))
    return folder


def without_tag(name: str) -> tuple[str, str]:
    """`org/name:tag@revision` is `org/name@revision` and the tag."""
    tagged = re.fullmatch(r"(.+):([^:@]+)(@[^:]*)?", name)
    return (tagged[1] + (tagged[3] or ""), tagged[2]) if tagged else (name, "")


def may_be_gguf(folder: Path) -> bool:
    return not any(any(folder.glob(pattern)) for pattern in NOT_FOR_GGUF)


def choose_gguf(name: str, files: Iterable[str], tag: str, default_tags: Iterable[str]) -> str | None:
    """The only model among `files` with that tag in its name. A model may be there both whole and in parts."""
    firsts = (parts_of(file)[0] for file in files if file.endswith(".gguf"))
    models = {PART.sub("", file): file for file in sorted(firsts) if file == tag or not BESIDE_GGUF.search(file)}
    if not models and not tag:
        return None
    if not models:
        raise UserError(f"{name} has no GGUF files, so :{tag} names none")
    found = list(models)
    if asked := tag not in ("", "latest"):
        found = with_tag(found, PART.sub("", tag))
    elif len(found) > 1:
        found = next(filter(None, (with_tag(found, default) for default in default_tags)), found)
    if len(found) == 1:
        return models[found[0]]
    fault = f"no GGUF file for {tag}" if not found else f"several GGUF files{f' for {tag}' * asked}"
    raise UserError(f"{name} has {fault}; name one of these after a colon: {', '.join(found or models)}")


def with_tag(files: list[str], tag: str) -> list[str]:
    """Of Q4_0 and UD-Q4_0, the tag Q4_0 is the first's. F16 is not BF16's."""
    last, within = (rf"(^|[-._/]){re.escape(tag)}{after}" for after in (r"(\.gguf)?$", "[-.]"))
    for pattern in (rf"(?<!-UD){last}", last, within):
        if found := [file for file in files if re.search(pattern, file, re.IGNORECASE)]:
            return found
    return []


@cache
def listing(name: str, folder: Path) -> list[str]:
    """The files of the commit that `folder` is a snapshot of. Out of the hub's reach, those that are cached."""
    from huggingface_hub import list_repo_files

    with suppress(Exception):
        return list_repo_files(name.partition("@")[0], revision=folder.name)
    return [file.relative_to(folder).as_posix() for file in folder.glob("**/*.gguf")]


def check_hub_name(name: str, path: Path) -> None:
    """Refuse a name that is neither a folder nor a hub name, and say what it looks like."""
    if path.is_file():
        raise UserError(f"{name} is a file; name a GGUF file, or the folder that holds config.json and the weights")
    if link := re.match(r"(?:https?://|hf://)?(?:(?:huggingface|hf)\.co/|(?<=hf://))([\w.-]+/[\w.-]+)", name):
        end = re.search(r"(?:/(?=[^/]+\.gguf)|:)([\w.-]+)(\?.*)?$", name[link.end() :])
        raise UserError(f"{name} is a link; pass the name in it, {link[1]}{f':{end[1]}' if end else ''}")
    place, tag = without_tag(name)
    if place.lower().endswith(".gguf"):
        raise UserError(f"there is no file {name!r}; a file on the hub is org/name:file.gguf")
    if tag and re.fullmatch(r"\w[\w.-]*", place):
        raise UserError(f"{name} looks like a name of Ollama's; pass a folder, or a hub name such as {DEFAULT_MODEL}")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.*)?", place):
        raise UserError(f"there is no folder {name!r}")


def at_revision(name: str, revision: str | None) -> str:
    """As in transformers, a folder ignores the revision."""
    return f"{name}@{revision}" if revision and not Path(name).expanduser().exists() else name


def commit_of_config(name: str) -> str | None:
    """The commit that transformers would load. A mirror's API may name another, for which it has no files."""
    from huggingface_hub import hf_hub_download

    repo, _, revision = name.partition("@")
    with suppress(Exception), progress_bars(False):  # an adapter has no config.json; `snapshot` reports the rest
        return Path(hf_hub_download(repo, "config.json", revision=revision or None)).parent.name
    return None


@cache
def snapshot(name: str, commit: str | None, patterns: tuple[str, ...], quiet: bool = True) -> Path:
    from huggingface_hub import is_offline_mode, snapshot_download

    repo, _, revision = name.partition("@")
    try:
        with progress_bars(not quiet):
            return Path(
                snapshot_download(
                    repo,
                    revision=commit or revision or None,
                    allow_patterns=list(patterns),
                    ignore_patterns=list(SKIPPED),
                    local_files_only=is_offline_mode(),
                )
            )
    except Exception as error:  # each HTTP library has its own family of errors
        # Offline, the cache may lack files that nothing reads. One that is needed is reported where it is opened.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = f"it answered {status}; check the name, and for a gated model run `hf auth login`"
        reason = reason if status else "HF_HUB_OFFLINE is set" if is_offline_mode() else type(error).__name__
        raise UserError(f"{name} is not a folder, and could not be fetched from the hub ({reason})") from None


@contextmanager
def progress_bars(shown: bool) -> Iterator[None]:
    """In huggingface_hub 1.5, `disable_progress_bars` is not yet a context manager."""
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with ExitStack() as stack:
        if not shown and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield
