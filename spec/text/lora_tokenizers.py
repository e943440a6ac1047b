"""An adapter that was saved with another chat template or EOS than its base's was trained with those."""

import pickle
from collections.abc import Mapping
from typing import Any

from draftwood.spec.config import EngineConfig, LoraModule
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.spec.utils.sources import TOKENIZER_FILES, lora_folder, tokenizer_source


def load_with_loras(
    config: EngineConfig,
    chat_template: str | None = None,
    allow_special_tokens: bool = False,
    template_defaults: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """The model's tokenizer, with its `of_loras`. A tokenizer is large, so those that frame chats alike share one."""
    options = chat_template, allow_special_tokens, template_defaults
    base = Tokenizer.load(tokenizer_source(config), *options)
    kinds = {framing(base): base}
    for module in config.lora_modules:
        folder = lora_folder(module)
        if not config.tokenizer and any((folder / name).exists() for name in TOKENIZER_FILES):
            check_vocabulary(own := Tokenizer.load(folder, *options), base, module)
            own.hf.chat_template = own.hf.chat_template or base.hf.chat_template
            if (own := kinds.setdefault(framing(own), own)) is not base:
                base.of_loras[module.name] = own
    return base


def pickled_with_loras(config: EngineConfig, *options: Any) -> bytes:
    return pickle.dumps(load_with_loras(config, *options))


def framing(tokenizer: Tokenizer) -> str:
    hf = tokenizer.hf
    return repr((hf.chat_template, hf.bos_token_id, hf.eos_token_id, tokenizer.encode("")))


def check_vocabulary(own: Tokenizer, base: Tokenizer, module: LoraModule) -> None:
    """Trainers often add a token for padding, which no prompt holds."""
    strays = {token for token, _ in own.hf.get_vocab().items() - base.hf.get_vocab().items()}
    if strays := strays - ({own.hf.pad_token} - {own.hf.eos_token}):
        raise module.cannot_share(f"its tokenizer has {min(strays)!r} where the base's has not")
