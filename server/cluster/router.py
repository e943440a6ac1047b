"""`placement.py`, as a router for Ray Serve."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from draftwood.server.cluster.placement import Prefixes, block_names, rank_replicas


class PrefixRouter(RequestRouter):
    """A request counts as load from the moment it is placed, so that a burst spreads out."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prefixes: dict[ReplicaID, Prefixes] = {}
        self._placed: dict[str, tuple[ReplicaID, PendingRequest]] = {}  # by Serve's own request id

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # if no replica answers, wait before asking again
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        self._prefixes = {name: self._prefixes.get(name) or Prefixes() for name in replicas}
        self._placed = {
            key: (name, request)
            for key, (name, request) in self._placed.items()
            if name in replicas and request is not pending_request and not request.future.cancelled()
        }
        names = block_names(pending_request.args[0])
        ranked = rank_replicas(names, self._prefixes, Counter(name for name, _ in self._placed.values()))
        self._prefixes[ranked[0]].add(names)
        self._placed[pending_request.metadata.internal_request_id] = ranked[0], pending_request
        return [[replicas[name]] for name in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if (key := pending_request.metadata.internal_request_id) in self._placed:
            self._placed[key] = replica_id, pending_request

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._placed.pop(internal_request_id, None)
