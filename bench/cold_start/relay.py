"""A TCP relay that caps the rate of each connection, as cloud storage does."""

import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

LOOPBACK = "127.0.0.1"
CHUNK_BYTES = 128 << 10
BURST_SECONDS = 0.02
"""How much of its idle time a connection may make up for. With none, each late wake-up would lower its rate."""


def copy_at(source: socket.socket, sink: socket.socket, rate: float) -> None:
    buffer, due = memoryview(bytearray(CHUNK_BYTES)), time.monotonic()
    with suppress(OSError):
        while count := source.recv_into(buffer):
            due = max(due, time.monotonic() - BURST_SECONDS) + count / rate
            time.sleep(max(0.0, due - time.monotonic()))
            sink.sendall(buffer[:count])
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


@contextmanager
def relay(port: int, copy: Callable[[socket.socket, socket.socket], None]) -> Iterator[int]:
    """Gives a port that leads to the local `port`. `copy` carries one direction of a connection."""

    class Connection(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)) as server:
                for end in (server, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=copy, args=(self.request, server), daemon=True).start()
                copy(server, self.request)

    with Relay((LOOPBACK, 0), Connection) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()


@contextmanager
def capped(port: int, rate: float) -> Iterator[str]:
    """Gives an address that leads to the local `port`, at `rate` bytes a second on each connection."""
    with relay(port, lambda source, sink: copy_at(source, sink, rate)) as own_port:
        yield f"{LOOPBACK}:{own_port}"
