"""The real front end and replicas in one event loop, with stand-ins for Ray and the engines."""

import asyncio
import importlib
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from draftwood.server.cluster import reports
from draftwood.server.cluster.settings import ClusterConfig
from draftwood.server.engine_client.wire import ReplaceDraft
from draftwood.server.logs import log_level
from draftwood.server.protocol.errors import ApiError
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.scheduling.request import ModelInfo

SIZES = {"vocab_size": 9, "max_model_len": 9, "kv_pages": 9, "page_tokens": 16}
INFO = ModelInfo(**SIZES, eos_tokens=frozenset(), sampling_defaults={}, backend="", draft="")
CONFIG, CLUSTER = EngineConfig(draft="folder"), ClusterConfig(ray_address="auto")


class Node:
    """A `Supervisor`, and its copy of the draft's folder, where None is a damaged draft."""

    def __init__(self, folder):
        self.folder, self.ready, self.may_finish_loading = folder, False, asyncio.Event()
        self.may_finish_loading.set()

    def load(self, config):
        if config.draft != "lookup" and self.folder is None:
            raise UserError("damaged")
        return SimpleNamespace(info=replace(INFO, draft=self.folder))

    def supervise(self, load, config):
        self.info = load(config).info
        return self

    async def run(self, on_ready, on_step):
        await self.may_finish_loading.wait()
        self.ready = True
        on_ready(self.info)
        await asyncio.Event().wait()

    async def replace_draft(self, order):
        return self.load(CONFIG).info


def test_a_reload_reaches_replicas_that_serve_load_or_start_later(monkeypatch):
    ray = MagicMock(**{"util.get_node_ip_address.return_value": "127.0.0.1"})
    ray.serve.status().applications = {"app": SimpleNamespace(status="RUNNING")}
    ray.RayError = ConnectionError
    for name in ("ray", "ray.exceptions", "ray.serve", "ray.serve.config", "ray.serve.handle", "grpc"):
        monkeypatch.setitem(sys.modules, name, ray)
    backend, replica = (importlib.import_module(f"draftwood.server.cluster.{name}") for name in ("backend", "replica"))
    monkeypatch.setattr(reports, "HEARTBEAT_S", 0.01)
    for name in ("os", "configure_logging", "set_log_level"):
        monkeypatch.setattr(replica, name, MagicMock())

    async def main():
        async def until(**drafts):
            async with asyncio.timeout(60):
                while not (cluster.ready and cluster.replica_drafts() == drafts):
                    await asyncio.sleep(0.01)

        def start(name, node):
            ray.serve.get_replica_context().replica_id.unique_id = name
            replica.Supervisor, replica.load_engine = node.supervise, node.load
            actor, address = object.__new__(replica.Replica), cluster._report_server.address
            tasks.append(asyncio.create_task(actor.__init__(CLUSTER, CONFIG, {}, log_level(), address, True, None)))

        cluster, reload = backend.Cluster(CLUSTER, CONFIG, {}, "app"), ReplaceDraft(None, None)
        tasks = [asyncio.create_task(cluster.run(lambda info: None, lambda stats: None))]
        start("a", a := Node("v1"))
        await until(a="v1")
        start("b", b := Node("v1"))
        b.may_finish_loading.clear()
        await until(a="v1", b=None)
        a.folder = b.folder = "v2"
        assert (await cluster.replace_draft(reload)).draft == "v2"
        b.may_finish_loading.set()
        await until(a="v2", b="v2")

        a.folder, b.folder = "v3", None
        with pytest.raises(ApiError, match=r"1 of 2 replicas took the new draft. Not b: damaged.*partly"):
            await cluster.replace_draft(reload)
        a.folder = None
        with pytest.raises(UserError, match=r"^damaged$"):
            await cluster.replace_draft(reload)
        start("c", c := Node(None))
        await until(a="v3", b="v2", c="lookup, since the draft folder did not load: damaged")
        a.folder = b.folder = c.folder = "v4"
        await cluster.replace_draft(reload)
        assert cluster.replica_drafts() == dict.fromkeys("abc", "v4")

    asyncio.run(main())
