"""The front end's settings."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from draftwood.spec.errors import UserError

KEY_VARIABLE = "DRAFTWOOD_API_KEY"
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+")
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

Capture = Callable[[list[int], list[int]], None]  # takes a prompt and its completion, and never blocks


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    served_model_name: list[str]  # the first is the one that metrics carry
    max_num_seqs: int  # how many of the admitted requests can run at once
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256
    request_timeout_s: float | None = None
    drain_timeout_s: float = 30.0
    response_store_mb: float = 128.0  # for the Responses API; 0 keeps nothing
    wandb: str | None = None
    allowed_origins: list[str] = field(default_factory=list)  # for CORS
    ignore_generation_config: bool = False  # the checkpoint's sampling defaults
    sampling_defaults: dict[str, float] = field(default_factory=dict)  # these win over the checkpoint's

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise UserError(f"port must be between 0 and 65535, not {self.port}")
        for name in ("max_queue", "drain_timeout_s", "response_store_mb"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UserError(f"{name} must be 0 or more, not {getattr(self, name)}")
        if self.request_timeout_s is not None and not 0 < self.request_timeout_s < math.inf:
            raise UserError(f"request_timeout_s must be above 0, not {self.request_timeout_s}")
        for origin in self.allowed_origins:
            if not ORIGIN.fullmatch(origin):
                raise UserError(f"allowed_origins takes * or origins such as https://example.com, not {origin!r}")
        # An unset shell variable must not open the server to everyone.
        if self.api_key is not None and not self.api_key.strip():
            raise UserError("api_key is empty; leave it out to serve without a key")
        for name, values in (("host", [self.host]), ("served_model_name", self.served_model_name)):
            if not all(values):
                raise UserError(f"{name} is empty")
            if CONTROL.search("".join(values)):
                raise UserError(f"{name} holds a control character")

    @property
    def places(self) -> int:
        """How many choices may be admitted at once, running or queued."""
        return self.max_num_seqs + self.max_queue
