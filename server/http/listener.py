"""The listening socket. It is opened before anything slow, so that a taken port is reported at once."""

import errno
import os
import socket

from draftwood.spec.errors import UserError

# Left alone, the kernel buffers megabytes for each client, and one that has stopped reading would never be noticed.
SEND_BUFFER_BYTES = 128 << 10
UNACKNOWLEDGED_MS = 60_000
BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except (socket.gaierror, UnicodeError):
        raise UserError(f"cannot listen on {host}: no such host") from None
    except OSError as error:
        advice = "; choose another with --port" if error.errno == errno.EADDRINUSE else ""
        raise UserError(f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}{advice}") from None
    # Connections inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNACKNOWLEDGED_MS)
    return listener
