"""The pools, as a Ray Serve application with no HTTP of its own."""

import logging
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from draftwood.server.cluster.replica import Replica
from draftwood.server.cluster.reports import Address
from draftwood.server.cluster.settings import ClusterConfig
from draftwood.server.logs import log_level
from draftwood.spec.config import EngineConfig
from draftwood.spec.utils import hub

LOGGING = {"log_level": "ERROR", "enable_access_log": False}
ROUTER: dict[str, Any] = {"request_router_class": "draftwood.server.cluster.router.PrefixRouter"}
UPSCALE_S = 5  # a queue must last this long to earn another replica
DOWNSCALE_S = 300


def deploy(
    cluster: ClusterConfig, engine: EngineConfig, resources: dict[str, int], name: str, address: Address
) -> DeploymentHandle:
    """Returns at once, with the handle of the decode pool."""
    pool = serve.deployment(
        Replica,
        ray_actor_options=resources,
        max_ongoing_requests=2**20,  # the front end bounds the queue, and engines order it by priority
        request_router_config=RequestRouterConfig(**ROUTER),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config=LOGGING,
    )
    prefill = None
    if cluster.prefill_replicas:
        sized = pool.options(name="prefill", num_replicas=cluster.prefill_replicas)
        prefill = sized.bind(cluster, engine, hub.commits, log_level(), address, False, None)
    decode = pool.options(name="decode", **scaling(cluster)).bind(
        cluster, engine, hub.commits, log_level(), address, True, prefill
    )
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=LOGGING)
    target = serve.RunTarget(decode, name=name, route_prefix=None)
    return serve.run_many([target], wait_for_applications_running=False)[0]


def scaling(cluster: ClusterConfig) -> dict[str, Any]:
    if cluster.most_replicas == cluster.replicas:
        return {"num_replicas": cluster.replicas}
    return {
        "autoscaling_config": {
            "min_replicas": cluster.replicas,
            "max_replicas": cluster.most_replicas,
            "target_ongoing_requests": cluster.requests_per_replica,
            "upscale_delay_s": UPSCALE_S,
            "downscale_delay_s": DOWNSCALE_S,
        }
    }
