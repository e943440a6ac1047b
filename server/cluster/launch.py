"""Start a private Ray, or join a cluster, and say what each replica needs of it."""

import atexit
import logging
import os
import secrets
import shutil
import site
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import psutil

from draftwood.server.cluster.settings import ClusterConfig
from draftwood.server.engine_client.backend import Backend
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.utils.ray_cluster import join_ray
from draftwood.spec.utils.sources import pin_commits
from draftwood.verify_kernels.cpu.machine import usable_cores

# Ray reads these as it is imported.
LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback, and look for no route outwards
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    # Ray's bookkeeping shares the replicas' cores, and nothing here reads its task events or its metrics.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve warns about its own use of Ray
}


def start_local_ray(cpus: int = 1) -> str:
    """Returns its address. It ends with the calling thread, and talks to nothing beyond this machine."""
    # Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless the home folder has the
    # file in which its cluster launcher says so. Ray's own processes therefore get a home with one.
    home, ray_home = str(Path.home()), tempfile.mkdtemp(prefix="draftwood-ray-")
    atexit.register(shutil.rmtree, ray_home, ignore_errors=True)  # before Ray's own handler, so that it runs after
    Path(ray_home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(LOCAL_ENVIRONMENT, PYTHONUSERBASE=site.getuserbase())
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:  # replicas have the real home, and must find the same token
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    import ray

    os.environ["HOME"] = ray_home
    try:
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # left to find out, Ray would ask a metadata address for these too
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": home}},
        )
    finally:
        os.environ["HOME"] = home
    for child in psutil.Process().children():
        if any(word.endswith("dashboard.py") for word in child.cmdline()):  # it runs only for usage statistics
            child.kill()
    return str(ray.get_runtime_context().gcs_address)


def launch(cluster: ClusterConfig, engine: EngineConfig, name: str) -> Backend:
    """Call this on the main thread, before signal handlers are set. `name` tells servers on one cluster apart."""
    if not (find_spec("ray") and find_spec("starlette")):
        raise UserError("replicas need Ray Serve; install draftwood's `cluster` extra, as draftwood[cluster]")
    if ":" in engine.device:
        raise UserError("Ray gives each replica its GPUs, so use --device cuda, and CUDA_VISIBLE_DEVICES to choose")
    pin_commits(engine)
    if cluster.ray_address:
        join_ray(cluster.ray_address)
    else:
        start_local_ray()
    import ray

    from draftwood.server.cluster.backend import Cluster

    found, ranks = ray.cluster_resources(), engine.tensor_parallel_size
    processes = (cluster.most_replicas + cluster.prefill_replicas) * ranks * engine.pipeline_parallel_size
    if not cluster.ray_address:  # or each replica's engine asks Ray for its later stages
        ranks *= engine.pipeline_parallel_size
    on_gpus = engine.device == "cuda" or (engine.device == "auto" and engine.backend != "cpu" and "GPU" in found)
    if on_gpus and not cluster.ray_address and found.get("GPU", 0) < processes:
        raise UserError(f"these replicas need {processes} GPUs, and this machine has {found.get('GPU', 0):g}")
    if cluster.ray_address:
        node_cores = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
        cores = min(found.get("CPU", 0) // processes, node_cores // ranks)
    else:
        cores = usable_cores() // processes
    threads = engine.threads or (1 if on_gpus else max(int(cores), 1))
    # A private Ray has no other tenants to keep cores from, so it need not count them.
    resources = {"num_cpus": threads * ranks if cluster.ray_address else 0, "num_gpus": ranks if on_gpus else 0}
    address = str(ray.get_runtime_context().gcs_address) if cluster.ray_address else None
    return Cluster(cluster, replace(engine, threads=threads, ray_address=address), resources, name)
