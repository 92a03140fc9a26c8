"""A relay on loopback that delays each byte, as a distant server's link does.

It has a process of its own, since a busy client would keep its threads waiting.
"""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


@contextmanager
def slow_link(url: str, seconds: float) -> Iterator[str]:
    """The address at which the local server at `url` is `seconds` away in each direction."""
    command = [sys.executable, __file__, str(urlsplit(url).port), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        yield f"http://127.0.0.1:{int(relay.stdout.readline())}"


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, seconds: float) -> None:
    clock = asyncio.get_running_loop().time
    on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def take() -> None:
        with suppress(OSError):
            while data := await source.read(2**20):
                on_the_way.put_nowait((clock() + seconds, data))
        on_the_way.put_nowait((0, b""))

    taking = asyncio.create_task(take())
    while (piece := await on_the_way.get())[1]:
        await asyncio.sleep(max(piece[0] - clock(), 0))
        sink.write(piece[1])
    sink.close()
    await taking


async def _relay(port: int, seconds: float) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                _carry(reader, far_writer, seconds), _carry(far_reader, writer, seconds)
            )

    listener = await asyncio.start_server(join, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # which ends with the process that started this one


if __name__ == "__main__":
    asyncio.run(_relay(int(sys.argv[1]), float(sys.argv[2])))
