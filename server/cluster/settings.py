"""The cluster's settings. Importing this does not import Ray."""

from dataclasses import dataclass

from draftwood.spec.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    replicas: int = 1
    max_replicas: int | None = None  # above `replicas`, the count follows the load
    requests_per_replica: int = 16  # running or queued; autoscaling aims at this
    prefill_replicas: int = 0
    prefill_min_tokens: int = 256  # a prompt with fewer tokens to compute is not worth a transfer
    ray_address: str | None = None  # None starts a Ray on this machine

    def __post_init__(self) -> None:
        least = {
            "replicas": 1,
            "max_replicas": self.replicas,
            "requests_per_replica": 1,
            "prefill_replicas": 0,
            "prefill_min_tokens": 1,
        }
        for name, low in least.items():
            if (value := getattr(self, name)) is not None and value < low:
                raise UserError(f"{name} must be at least {low}, not {value}")
        if self.ray_address is not None and (self.ray_address.strip() in ("", "local") or "://" in self.ray_address):
            raise UserError("ray_address must be auto or the HOST:PORT of a head node; leave it out for a local Ray")

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def needs_ray(self) -> bool:
        return self.most_replicas > 1 or self.prefill_replicas > 0 or self.ray_address is not None
