"""What the front end knows of its replicas, summed so that they look like one engine."""

from dataclasses import dataclass, field, replace

from draftwood.server.cluster.mailbox import HEARTBEAT_S, Letter
from draftwood.spec.outputs import StepStats
from draftwood.spec.scheduling.request import ModelInfo

SILENT_S = 5 * HEARTBEAT_S


@dataclass
class Member:
    decodes: bool
    info: ModelInfo | None = None
    heard_s: float = 0.0
    starts: int = 0  # of its engine
    last: StepStats = field(default_factory=StepStats)


class Fleet:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}

    def hear(self, letter: Letter, now_s: float) -> Member:
        member = self.members.setdefault(letter.sender, Member(letter.decodes))
        member.info, member.heard_s = letter.info, now_s
        return member

    def forget_silent(self, now_s: float) -> bool:
        """Only the figures depend on this. One that speaks again is simply back."""
        count = len(self.members)
        self.members = {name: member for name, member in self.members.items() if now_s - member.heard_s < SILENT_S}
        return len(self.members) < count

    @property
    def engines(self) -> list[ModelInfo]:
        """Those that can decode now."""
        return [member.info for member in self.members.values() if member.decodes and member.info]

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
        members = self.members.values()
        used = sum(member.last.used_pages for member in members if member.decodes and member.info)
        return replace(
            stats,
            running=sum(member.last.running for member in members),
            waiting=sum(member.last.waiting for member in members),
            used_pages=used and -(-used * kv_pages // sum(info.kv_pages for info in self.engines)),
        )
