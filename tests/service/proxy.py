"""A TCP proxy on loopback, which simulates a load balancer or a DNS name."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target_port)) as upstream:
            peers = {self.request: upstream, upstream: self.request}
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    peers[source].sendall(data)


@contextmanager
def run_proxy(target_port):
    """Assigning to the proxy's `target_port` redirects new connections, and does not affect open ones."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forwarder) as proxy:
        proxy.target_port, proxy.daemon_threads = target_port, True
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
