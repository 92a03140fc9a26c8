"""A TCP relay to a test's own server, whose connections the test can cut."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, url, *, block_websockets=False):
        self._upstream = ("127.0.0.1", urlsplit(url).port)
        self._block_websockets = block_websockets
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes_to_client = 0
        # Every connection is cut once this many more bytes have passed.
        self.cut_after = float("inf")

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
                if self._block_websockets and b"Upgrade: websocket" in data:
                    break
                self.bytes_to_client += len(data) * to_client
                self.cut_after -= len(data)
                if self.cut_after < 0:
                    self.cut_after = float("inf")
                    self.cut()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()
