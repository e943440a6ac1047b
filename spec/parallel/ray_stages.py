"""The later pipeline stages as Ray actors, on other machines where the cluster has room. They end with this process."""

import logging
import os
import signal
import socket
import threading
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch.distributed as dist
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from draftwood import __version__
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.parallel.ranks import SILENCE_S, check_group_is_free
from draftwood.spec.parallel.stage_worker import StageSettings, StageWorker
from draftwood.spec.utils.ray_cluster import join_ray
from draftwood.verify_kernels.errors import UnsupportedError

log = logging.getLogger(__name__)

PLACEMENT_S = 60  # for Ray to find the stages' cores and GPUs
TIMEOUT = timedelta(seconds=SILENCE_S)


def join_group(store: dist.Store, rank: int, stages: int) -> None:
    """Each listens only on the interface by which Ray knows its machine."""
    here = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == here for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=stages, timeout=TIMEOUT)


def store_at(host: str, port: int) -> dist.Store:
    """Ray pickles an actor's methods with the modules that they name, and torch's cannot all be pickled."""
    return dist.TCPStore(host, port, timeout=TIMEOUT)


@ray.remote
class StageActor:
    def load(self, version: str, settings: StageSettings) -> str | None:
        """Returns why it could not."""
        if version != __version__:
            return f"its machine has draftwood {__version__}, and the first stage's has {version}"
        try:
            self.worker = StageWorker(settings)
        except (UserError, UnsupportedError, OSError) as error:
            return str(error)
        return None

    def serve(self, host: str, port: int) -> None:
        join_group(store_at(host, port), self.worker.rank, self.worker.config.pipeline_parallel_size)
        self.worker.serve()


class RayStages:
    def __init__(self, address: str, configs: list[EngineConfig]) -> None:
        check_group_is_free()
        if not ray.is_initialized():
            handler = signal.getsignal(signal.SIGTERM)
            join_ray(address)
            if threading.current_thread() is threading.main_thread():  # Ray has put its own in place
                signal.signal(signal.SIGTERM, handler)
        self.host, self.closed = ray.util.get_node_ip_address(), False
        self.bundles = [{"CPU": float(own.threads or 1), "GPU": float(own.device == "cuda")} for own in configs]
        self.group = ray.util.placement_group([{f"node:{self.host}": 0.001}, *self.bundles], "SPREAD")
        self.actors: list[Any] = []
        self.loads: list[Any] = []
        if not self.group.wait(PLACEMENT_S):
            self.close()
            need = " and ".join(f"{count:g} {name}" for name, count in self.bundles[0].items() if count)
            raise UserError(f"in {PLACEMENT_S} s, Ray found no room for {len(configs)} more stages of {need} each")

    def start(self, settings: StageSettings) -> None:
        own, place = self.bundles[settings.rank - 1], PlacementGroupSchedulingStrategy(self.group, settings.rank)
        options = {"num_cpus": own["CPU"], "num_gpus": own["GPU"], "scheduling_strategy": place}
        self.actors.append(StageActor.options(**options).remote())  # type: ignore[attr-defined]
        self.loads.append(self.actors[-1].load.remote(__version__, settings))

    def join(self) -> None:
        for rank, load in enumerate(self.loads, 1):
            try:
                failure = ray.get(load)
            except RayTaskError:
                raise
            except RayError:
                failure = "it ended while loading; does its machine have draftwood, and enough memory?"
            if failure:
                raise UserError(f"pipeline stage {rank}: {failure}")
        listener = socket.create_server((self.host, 0))  # left to itself, the store would listen on every interface
        port = listener.getsockname()[1]
        store = dist.TCPStore(self.host, port, is_master=True, timeout=TIMEOUT, master_listen_fd=listener.detach())
        serving = [actor.serve.remote(self.host, port) for actor in self.actors]
        threading.Thread(target=self.watch, args=(serving,), daemon=True).start()
        join_group(store, 0, len(self.actors) + 1)

    def watch(self, serving: list[Any]) -> None:
        [ended], _ = ray.wait(serving)
        if not self.closed:
            log.error("pipeline stage %d has ended, so the first ends too", serving.index(ended) + 1)
            os._exit(1)

    def close(self) -> None:
        self.closed = True
        if dist.is_initialized():
            dist.destroy_process_group()
        if ray.is_initialized():
            ray.util.remove_placement_group(self.group)
