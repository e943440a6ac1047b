"""A result's `id` says what was asked, and of what. So the output file is all that a later run needs to carry on.

The digests are part of the stored format: a change to what goes into them needs a new version.
"""

import hashlib
import json
import re
from functools import cache

from draftwood.server.batch.rows import Row
from draftwood.server.protocol.base import Json
from draftwood.spec.config import EngineConfig
from draftwood.spec.utils import hub
from draftwood.spec.utils.gguf_file import parts_of
from draftwood.spec.utils.sources import base_of, is_adapter, model_source, tokenizer_source

FORMAT_VERSION = 1
RESULT_ID = re.compile(r"batch_req_dw(?P<version>\d+)_(?:(?P<weights>[0-9a-f]+)_(?P<settings>[0-9a-f]+)_)?\w+")
# The draft, the device and the engine's sizes are not here: they may change between runs.
ENGINE_SETTINGS = ("quantize", "dtype", "kv_cache_dtype", "generation_config")
MODEL_FILES = ("*.safetensors", "*model*.bin", "*config.json", "*.jinja", "chat_template.json")
TOKENIZER_FILES = ("tokenizer.*", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")


class Identity:
    def __init__(self, engine: EngineConfig, settings: Json) -> None:
        """`settings` are the front end's that change an answer."""
        sources = [model := model_source(engine), tokenizer_source(engine)]
        if is_adapter(folder := hub.find(model, weights=False)):
            sources.append(engine.base_model or base_of(folder, model))
        of_source = cache(source_digest)
        base = [of_source(source) for source in sources]
        self.weights = {"": digest(base, 8)}  # by the adapter's name
        self.weights |= {own.name: digest([base, of_source(own.path)], 8) for own in engine.lora_modules}
        settings = settings | {name: getattr(engine, name) for name in ENGINE_SETTINGS}
        given = {name: value for name, value in settings.items() if value and value not in ("auto", "none")}
        self.settings = digest(json.dumps(given, sort_keys=True), 8)

    def of(self, row: Row) -> str:
        weights = self.weights.get(str(row.body.get("model")), self.weights[""])
        asked = [row.number, row.error.message] if row.error else [row.url, row.body]
        return f"batch_req_dw{FORMAT_VERSION}_{weights}_{self.settings}_{digest([row.custom_id, *asked], 24)}"

    def difference(self, result_id: re.Match[str]) -> str:
        """Why an answer belongs to no row of this run."""
        if result_id["weights"] not in self.weights.values():
            return "came from another model or adapter, or from another revision of it"
        if result_id["settings"] != self.settings:
            return "was made with other settings, such as --quantize, --dtype or --chat-template"
        return "answers a row that has changed or left the input, or was run with other flags for its prompt"


def digest(value: object, digits: int) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:digits]


def source_digest(name: str) -> list[str]:
    """A hub name's commit, or what a local model's files hold, so that it may be moved or copied."""
    path = hub.find(name, weights=False)
    if name in hub.commits:
        return [hub.commits[name], path.name]
    if path.is_file():
        files = [path.with_name(part) for part in parts_of(path.name) if path.with_name(part).exists()]
    else:
        files = sorted({file for pattern in MODEL_FILES + TOKENIZER_FILES for file in path.glob(pattern)})
    digests = []
    for file in files:
        with file.open("rb") as content:
            digests.append(hashlib.file_digest(content, "sha256").hexdigest())
    return digests
