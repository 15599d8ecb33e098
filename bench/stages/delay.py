"""A TCP relay that delays all bytes, as a longer link does."""

import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cold_start.relay import CHUNK_BYTES, relay


@contextmanager
def delayed(port: int, seconds: float) -> Iterator[int]:
    """Gives a port that leads to the local `port`, so many seconds later in each direction."""

    def copy(source: socket.socket, sink: socket.socket) -> None:
        on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        deliverer = threading.Thread(target=deliver, args=(on_the_way, sink), daemon=True)
        deliverer.start()
        with suppress(OSError):
            while chunk := source.recv(CHUNK_BYTES):
                on_the_way.put((time.monotonic() + seconds, chunk))
        on_the_way.put((0.0, b""))
        deliverer.join()

    with relay(port, copy) as own_port:
        yield own_port


def deliver(on_the_way: "queue.SimpleQueue[tuple[float, bytes]]", sink: socket.socket) -> None:
    with suppress(OSError):
        for due, chunk in iter(on_the_way.get, (0.0, b"")):
            time.sleep(max(0.0, due - time.monotonic()))
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_RDWR)
