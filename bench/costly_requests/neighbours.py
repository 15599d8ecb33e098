"""The pace of a stream while other clients send costly requests, one after another."""

import random
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from statistics import mean
from threading import Event, Thread

from comparison.servers import Server
from comparison.tables import table

from .inputs import choices, digits_and_punctuation, properties, salt
from .setup import TEXT, Body, Models, encode, send, status_of

TOKENS = 400
PLAIN = {"prompt": "Once", "max_tokens": TOKENS, "ignore_eos": True, "stream": True, "seed": 1}
SHORT = {"prompt": "Hello", "max_tokens": 64}
LONG_TEXT = digits_and_punctuation(2_000_000)

Answer = tuple[int, float]
"""A status, and the seconds that it took."""

CASES: list[tuple[str, int, str, Callable[[], Body]]] = [
    ("A plain request, for comparison", 1, TEXT, lambda: SHORT),
    (r"`(\w+\s?){N}`, N near 1000", 1, TEXT, lambda: SHORT | {"guided_regex": rf"(\w+\s?){{{random.randint(900, 999)}}}"}),
    (r"`(\w+ ?){1,N}x`, N near 5000", 1, TEXT, lambda: SHORT | {"guided_regex": rf"(\w+ ?){{1,{random.randint(4000, 5000)}}}x"}),
    ("A regex whose states multiply", 1, TEXT, lambda: SHORT | {"guided_regex": f"(.*[a-f].{{9}}|.*[g-z].{{8}}){salt()}"}),
    ("12,000 choices", 1, TEXT, lambda: SHORT | {"guided_choice": choices(12_000)}),
    ("Schemas that reach the time limit", 8, TEXT, lambda: SHORT | {"guided_json": {"properties": properties(7000)}}),
    ("2 MB to `/tokenize`", 4, "/tokenize", lambda: {"prompt": LONG_TEXT}),
]


def neighbours(models: Models) -> str:
    rows = []
    with models.serve(models.real) as server:
        for title, clients, path, body in CASES:
            usual = mean(gaps(server))
            with load(server, clients, path, body) as answered:
                loaded = gaps(server)
                while not answered:
                    loaded += gaps(server)
                statuses = "/".join(sorted({str(status) for status, _ in answered}))
                answers = f"{statuses} in {mean(seconds for _, seconds in answered):.1f} s"
            pace = f"{usual * 1000:.1f}; {mean(loaded) * 1000:.1f}; {max(loaded) * 1000:.0f}"
            rows.append([title, str(clients), pace, f"{mean(loaded) / usual:.2f}", answers])
    return table(["beside", "clients", "ms alone; beside; longest", "ratio", "their answers"], rows)


def gaps(server: Server) -> list[float]:
    """The seconds between the tokens of one stream."""
    lines = send(server, TEXT, encode(PLAIN)).getresponse()
    arrivals = [time.monotonic() for line in lines if line.startswith(b"data: {")]
    return [later - earlier for earlier, later in zip(arrivals, arrivals[1:], strict=False)]


@contextmanager
def load(server: Server, clients: int, path: str, body: Callable[[], Body]) -> Iterator[list[Answer]]:
    """Yields the answers so far. At the end, the clients hang up."""
    stop = Event()
    answered: list[Answer] = []
    connections: list[HTTPConnection] = []

    def client(bodies: list[bytes]) -> None:
        with suppress(OSError, HTTPException):
            for own in bodies:
                start = time.monotonic()
                connections.append(connection := send(server, path, own))
                if stop.is_set():
                    return connection.close()
                answered.append((status_of(connection), time.monotonic() - start))
                # A request that is refused at once would otherwise make this a test of the client.
                time.sleep(0.02)

    # The bodies are made first, so that making them takes nothing from the server.
    count = 2 if path == "/tokenize" else 400 // clients**2
    threads = [Thread(target=client, args=([encode(body()) for _ in range(count)],)) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield answered
    finally:
        stop.set()
        for connection in connections:
            with suppress(OSError):
                if connection.sock:
                    connection.sock.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()
        time.sleep(1)
