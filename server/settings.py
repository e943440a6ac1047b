"""The front end's settings."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from draftwood.server.telemetry.advice import Advisor
from draftwood.spec.config import LoraModule
from draftwood.spec.errors import UserError

KEY_VARIABLE = "DRAFTWOOD_API_KEY"
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+")
HOST = re.compile(r"\*|(\*\.)?[\w:-]+(\.[\w-]+)*", re.ASCII)
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

CaptureTraffic = Callable[
    [list[int], list[int], str | None], None
]  # a prompt, its completion and adapter; never blocks


def host_name(host: str) -> str:
    """A `Host` header without its port, its brackets or its last dot."""
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    served_model_name: list[str]  # the first is the one that metrics carry
    max_num_seqs: int  # how many of the admitted requests can run at once
    lora_modules: Sequence[LoraModule] = ()
    max_loras: int | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: list[str] = field(default_factory=list, repr=False)  # any one of them lets a request in
    max_queue: int = 256
    request_timeout_s: float | None = None
    drain_timeout_s: float = 30.0
    response_store_mb: float = 128.0  # for the Responses API; 0 keeps nothing
    wandb: str | None = None
    allowed_hosts: list[str] = field(default_factory=list)  # beside this machine's own names
    allowed_origins: list[str] = field(default_factory=list)  # for CORS, as the next two are
    allowed_methods: list[str] = field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = field(default_factory=lambda: ["*"])
    sampling_defaults: dict[str, float] = field(default_factory=dict)  # these win over the checkpoint's
    advisor: Advisor = field(default_factory=Advisor)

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
        for host in self.allowed_hosts:
            if not HOST.fullmatch(host_name(host)):
                raise UserError(f"allowed_hosts takes * or names such as example.com and *.example.com, not {host!r}")
        # An unset shell variable must not open the server to everyone.
        if not all(key.strip() for key in self.api_key):
            raise UserError("api_key is empty; leave it out to serve without a key")
        for name, values in (("host", [self.host]), ("served_model_name", self.served_model_name)):
            if not all(values):
                raise UserError(f"{name} is empty")
            if CONTROL.search("".join(values)):
                raise UserError(f"{name} holds a control character")
        if taken := [module.name for module in self.lora_modules if module.name in self.served_model_name]:
            raise UserError(f"{taken[0]} names both the model and one of lora_modules")

    @property
    def model_names(self) -> list[str]:
        """All that a request may give as its `model`."""
        return [*self.served_model_name, *(module.name for module in self.lora_modules)]

    @property
    def places(self) -> int:
        """How many choices may be admitted at once, running or queued."""
        return self.max_num_seqs + self.max_queue
