"""A TCP relay to a test's own server, whose connections can be cut, slowed or silenced."""

import random
import socket
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, url, *, block_websockets=False):
        self._upstream = ("127.0.0.1", urlsplit(url).port)
        self._block_websockets = block_websockets
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes_to_client = self.bytes_to_server = 0
        # For each connection, in each direction.
        self.bytes_per_second = float("inf")
        # Every connection is cut once this many more bytes have passed.
        self.cut_after = float("inf")
        # The chance that a piece is delayed, is cut part-way, or is lost with all that follows.
        self.fault_rate = 0
        self.faults = 0
        self._random = random.Random(0)
        self._websockets, self._silenced = set(), set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._held = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        for end in list(self._sockets):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def silence_websockets(self):
        """The present ones stay open and carry nothing, as when a router forgets them."""
        self._silenced = set(self._websockets)

    def silence_requests(self):
        """The same for the present connections that are not WebSockets."""
        self._silenced = set(self._sockets) - self._websockets

    @contextmanager
    def holding_answers(self):
        """The client hears nothing. Yields a list of what the server has begun to say meanwhile."""
        self._held = []
        self._flowing.clear()
        try:
            yield self._held
        finally:
            self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(self._upstream)
                self._sockets += [client, server]
                for ends in ((client, server, False), (server, client, True)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, to_client):
        with suppress(OSError):
            while data := source.recv(65536):
                if b"Upgrade: websocket" in data:
                    if self._block_websockets:
                        break
                    self._websockets.update((source, sink))
                if to_client and not self._flowing.is_set():
                    self._held.append(data)
                    self._flowing.wait()
                self.bytes_to_client += len(data) * to_client
                self.bytes_to_server += len(data) * (not to_client)
                if delay := len(data) / self.bytes_per_second:
                    time.sleep(delay)
                self.cut_after -= len(data)
                if self.cut_after < 0:
                    self.cut_after = float("inf")
                    self.cut()
                if self._random.random() < self.fault_rate:
                    self._misbehave(source, sink, data)
                if source not in self._silenced:
                    sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def _misbehave(self, source, sink, data):
        self.faults += 1
        fault = self._random.choice(["delay", "cut", "drop"])
        if fault == "cut":
            sink.sendall(data[: self._random.randrange(len(data))])
        else:
            time.sleep(self._random.random() / 50)
        if fault != "delay":
            for end in (source, sink):
                end.shutdown(socket.SHUT_RDWR)
