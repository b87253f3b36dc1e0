"""Ports on the loopback interface."""

import random
import socket

from local_servers.errors import ServerError

LOOPBACK = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection binds a server's port while it restarts.
_PORT_RANGE = range(20_000, 32_000)
_allocated_ports: set[int] = set()


def is_port_free(port: int) -> bool:
    with socket.socket() as probe:
        # The servers set SO_REUSEADDR too, so sockets in TIME_WAIT do not block the port.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def find_free_port() -> int:
    """Return a port that nothing listens on and that no earlier call returned."""
    # SystemRandom, because tests seed the global generator and parallel runs would then pick the same ports.
    for port in random.SystemRandom().sample(_PORT_RANGE, 100):
        if port not in _allocated_ports and is_port_free(port):
            _allocated_ports.add(port)
            return port
    raise ServerError(f"Found no free port from {_PORT_RANGE.start} to {_PORT_RANGE.stop} on {LOOPBACK}.")
