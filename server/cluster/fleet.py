"""What the front end knows of its replicas, summed so that they look like one engine."""

from dataclasses import dataclass, field, replace

from draftwood.server.cluster.reports import HEARTBEAT_S, Reloaded, Report
from draftwood.spec.outputs import StepStats
from draftwood.spec.scheduling.request import ModelInfo

SILENT_S = 5 * HEARTBEAT_S


@dataclass
class ReplicaState:
    decodes: bool
    info: ModelInfo | None = None
    reloaded: Reloaded = field(default_factory=Reloaded)
    last_report_s: float = 0.0
    starts: int = 0  # of its engine
    last: StepStats = field(default_factory=StepStats)


class Fleet:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaState] = {}

    def update(self, report: Report, now_s: float) -> ReplicaState:
        replica = self.replicas.setdefault(report.sender, ReplicaState(report.decodes))
        replica.info, replica.reloaded, replica.last_report_s = report.info, report.reloaded, now_s
        return replica

    def forget_silent(self, now_s: float) -> bool:
        """Drop the replicas that have stopped reporting, and say if there were any. A later report adds one again."""
        count = len(self.replicas)
        self.replicas = {
            name: replica for name, replica in self.replicas.items() if now_s - replica.last_report_s < SILENT_S
        }
        return len(self.replicas) < count

    def reload_outcome(self, name: str, reloads: int) -> Reloaded | None:
        """None while that replica has yet to answer."""
        if (replica := self.replicas.get(name)) is None:
            return Reloaded(reloads, "it stopped reporting")
        if replica.reloaded.reloads >= reloads:
            return replica.reloaded
        return None if replica.info else Reloaded(reloads, "its engine is restarting")

    @property
    def engines(self) -> list[ModelInfo]:
        """The engines that are ready to decode."""
        return [replica.info for replica in self.replicas.values() if replica.decodes and replica.info]

    def info(self) -> ModelInfo:
        engines = self.engines
        return replace(
            engines[0],
            max_model_len=min(info.max_model_len for info in engines),
            kv_pages=sum(info.kv_pages for info in engines),
            backend=f"{len(engines)} x {engines[0].backend}",
        )

    def total(self, stats: StepStats, kv_pages: int) -> StepStats:
        """One replica's step, with the whole fleet's gauges. KV use is scaled to a pool of `kv_pages`."""
        replicas = self.replicas.values()
        used = sum(replica.last.used_pages for replica in replicas if replica.decodes and replica.info)
        return replace(
            stats,
            running=sum(replica.last.running for replica in replicas),
            waiting=sum(replica.last.waiting for replica in replicas),
            used_pages=used and -(-used * kv_pages // sum(info.kv_pages for info in self.engines)),
        )
