"""How a checkpoint wants to be sampled, and where its output ends."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftwood.spec.errors import RequestError, UserError
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.utils.files import read_json

log = logging.getLogger(__name__)

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", *PENALTIES)
HONOURED = (*SAMPLING_FIELDS, "bad_words_ids", "do_sample", "max_new_tokens", "suppress_tokens")
# These change transformers' output, or llama.cpp's, unless they have the value given here.
UNSUPPORTED = {
    key: neutral
    for neutral, keys in {
        1: "encoder_repetition_penalty guidance_scale num_beams typical_p",
        0: "encoder_no_repeat_ngram_size epsilon_cutoff eta_cutoff min_length min_new_tokens no_repeat_ngram_size "
        "general.sampling.mirostat general.sampling.xtc_probability penalty_alpha token_healing",
        None: "begin_suppress_tokens constraints dola_layers exponential_decay_length_penalty force_words_ids "
        "forced_bos_token_id forced_eos_token_id max_time sequence_bias stop_strings top_h watermarking_config",
    }.items()
    for key in keys.split()
}
# Old releases of transformers wrote all of their defaults into config.json, so there these say nothing.
OLD_DEFAULTS = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}


@dataclass(frozen=True)
class GenerationConfig:
    eos_tokens: frozenset[int] = frozenset()
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "GenerationConfig":
        """`generation_config.json`, or else `config.json`, whose EOS also counts where the first names none."""
        own, model = (without_nulls(folder / name) for name in ("generation_config.json", "config.json"))
        model = (model.get("text_config") or {}) | model
        eos = own.get("eos_token_id", model.get("eos_token_id"))
        tokens = [token for token in (eos if isinstance(eos, list) else [eos]) if token is not None]
        if not all(isinstance(token, int) for token in tokens):
            raise UserError(f"eos_token_id in {folder} must be a token id or a list of them, not {eos!r}")
        keys = (key for key in (*HONOURED, *UNSUPPORTED) if model.get(key) not in (None, OLD_DEFAULTS.get(key)))
        return cls(frozenset(tokens), own or {key: model[key] for key in keys})

    def __or__(self, adapter: "GenerationConfig") -> "GenerationConfig":
        return GenerationConfig(self.eos_tokens | adapter.eos_tokens, self.settings | adapter.settings)

    def check(self, name: str) -> None:
        """Refuse wrong defaults at start-up. Otherwise every request that leaves such a field unset would fail."""
        import transformers

        try:
            self.defaults(0)
        except (RequestError, TypeError, ValueError) as error:
            raise UserError(
                f"in the generation config of {name}, {error}; --generation-config vllm ignores its defaults"
            ) from None
        # transformers' other settings are for its caches, beams and outputs.
        known = {*transformers.GenerationConfig().to_dict(), *HONOURED}
        if unknown := ", ".join(sorted(key for key in self.settings.keys() - known if not key.startswith("_"))):
            log.warning("like transformers, draftwood ignores %s in the generation config of %s", unknown, name)

    def defaults(self, vocab_size: int) -> dict[str, Any]:
        """Fields of `SamplingParams`, and `max_tokens`, for requests that leave them unset."""
        settings = self.settings
        for key, neutral in UNSUPPORTED.items():
            if settings.get(key) not in (None, neutral, []):
                raise ValueError(f"{key} is not supported")
        defaults = {key: settings[key] for key in SAMPLING_FIELDS if key in settings}
        if settings.get("do_sample") is False:
            defaults["temperature"] = 0.0
        for key, value in defaults.items():
            if not isinstance(value, int | float):
                raise ValueError(f"{key} must be a number, not {value!r}")
        if "top_k" in defaults:
            defaults["top_k"] = max(defaults["top_k"], 0)  # -1 also keeps all
        ends = [[token] for token in self.eos_tokens]  # transformers does not take these for bad words
        words = [tuple(word) for word in settings.get("bad_words_ids", ()) if word not in ends]
        if words := [*words, *((token,) for token in settings.get("suppress_tokens", ()))]:
            if not all(isinstance(token, int) and token >= 0 for word in words for token in word):
                raise ValueError("bad_words_ids and suppress_tokens must hold token ids")
            defaults["bad_words"] = tuple(word for word in words if all(token < vocab_size for token in word))
        SamplingParams(**defaults)
        if "max_new_tokens" in settings:
            if not isinstance(most := settings["max_new_tokens"], int) or most < 1:
                raise ValueError(f"max_new_tokens must be a whole number above 0, not {most!r}")
            defaults["max_tokens"] = most
        return defaults


def without_nulls(path: Path) -> dict[str, Any]:
    return {key: value for key, value in read_json(path).items() if value is not None} if path.exists() else {}
