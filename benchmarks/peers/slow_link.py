"""A relay on loopback that delays each byte and limits their rate, as a distant server's link does.

It has a process of its own, since a busy client would keep its threads waiting.
"""

import asyncio
import math
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

# What a link with a limited rate takes from its sender before it has carried it.
_QUEUE_SECONDS = 0.02


class Link(NamedTuple):
    url: str
    relay: subprocess.Popen[bytes]

    def bytes_sent(self) -> int:
        """By all clients, so far."""
        self.relay.stdin.write(b"\n")
        self.relay.stdin.flush()
        return int(self.relay.stdout.readline())


@contextmanager
def shaped_link(url: str, seconds: float, bits_per_second: float) -> Iterator[Link]:
    """A link to the local server at `url`, with this delay and rate in each direction."""
    figures = map(str, (urlsplit(url).port, seconds, bits_per_second))
    command = [sys.executable, __file__, *figures]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        yield Link(f"http://127.0.0.1:{int(relay.stdout.readline())}", relay)


@contextmanager
def slow_link(url: str, seconds: float) -> Iterator[str]:
    """The address at which the local server at `url` is `seconds` away in each direction."""
    with shaped_link(url, seconds, math.inf) as link:
        yield link.url


class _Direction:
    """All connections share it."""

    def __init__(self, seconds: float, bits_per_second: float) -> None:
        self.carried = 0
        self._seconds = seconds
        self._bytes_per_second = bits_per_second / 8
        self._free_at = 0.0

    async def carry(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        clock = asyncio.get_running_loop().time
        on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def take() -> None:
            with suppress(OSError):
                while data := await source.read(2**20):
                    self.carried += len(data)
                    self._free_at = max(self._free_at, clock()) + len(data) / self._bytes_per_second
                    on_the_way.put_nowait((self._free_at + self._seconds, data))
                    if (excess := self._free_at - clock() - _QUEUE_SECONDS) > 0:
                        await asyncio.sleep(excess)
            on_the_way.put_nowait((0, b""))

        taking = asyncio.create_task(take())
        while (piece := await on_the_way.get())[1]:
            await asyncio.sleep(max(piece[0] - clock(), 0))
            sink.write(piece[1])
        sink.close()
        await taking


async def _relay(port: int, up: _Direction, down: _Direction) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(up.carry(reader, far_writer), down.carry(far_reader, writer))

    listener = await asyncio.start_server(join, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.readline):  # until the process that started this ends
        print(up.carried, flush=True)


if __name__ == "__main__":
    shape = [float(figure) for figure in sys.argv[2:]]
    asyncio.run(_relay(int(sys.argv[1]), _Direction(*shape), _Direction(*shape)))
