"""The two patches of Ray's private code, which keep a private Ray from talking beyond this machine.

Ray has a setting for neither. pyproject.toml therefore pins it to the minor version that these were checked on. Before
raising the pin, run `make test-cluster`, which looks at every process and socket that Ray opens.
"""

from contextlib import AbstractContextManager
from unittest.mock import patch


def without_api_server() -> AbstractContextManager[object]:
    """Even with the dashboard and usage statistics off, it asks cloud metadata addresses where it runs."""
    from ray._private.node import Node

    return patch.object(Node, "start_api_server")


def bind_replica_to_loopback() -> None:
    """Serve opens a gRPC port on every interface for each replica, just after its constructor returns."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))
