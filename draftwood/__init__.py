"""An LLM server built around speculative decoding."""

import importlib
from typing import TYPE_CHECKING, Any

from draftwood.spec.errors import BatchError, RequestError, UserError

if TYPE_CHECKING:
    from draftwood.llm import LLM, Completion

__all__ = ["LLM", "BatchError", "Completion", "RequestError", "UserError"]
__version__ = "0.2.0"  # the build reads it from here


def __getattr__(name: str) -> Any:
    """Every process imports this package, and most of them need none of the Python API's dependencies."""
    if name in __all__:
        return getattr(importlib.import_module("draftwood.llm"), name)
    raise AttributeError(f"module 'draftwood' has no attribute {name!r}")
