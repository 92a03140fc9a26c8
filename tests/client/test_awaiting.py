import asyncio
import signal
from contextlib import contextmanager

import numpy as np
import pytest

import opwire
from opwire_service.process import local_server
from tests.helpers import eventually, run_python, slowly


@pytest.fixture(scope="module")
def own_server():
    with local_server() as running:
        yield running


@pytest.fixture
def paused(own_server):
    """Opens a context, and gives a block in which its server answers nothing."""

    @contextmanager
    def paused():
        own_server.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            own_server.process.send_signal(signal.SIGCONT)

    with opwire.connect(own_server.url, own_server.token, transport="websocket"):
        yield paused


WAITS = {
    "numpy": lambda x: x.numpy_async(),
    "item": lambda x: x.item_async(),
    "asarray": lambda _: opwire.asarray_async(np.ones(2**19)),
    "context": lambda _: opwire.synchronize_async(),
    "stream": lambda _: opwire.current_stream().synchronize_async(),
    "event": lambda _: opwire.current_stream().record_event().synchronize_async(),
}


def test_values_arrive(context):
    async def main():
        array = np.arange(2.0**19)
        x = await opwire.asarray_async(array, opwire.float32)
        assert (x.device, x.dtype) == (context, opwire.float32)
        np.testing.assert_array_equal(await (x + 1).numpy_async(), array + 1)
        assert await x[7].item_async() == 7
        await opwire.Event().synchronize_async()

    asyncio.run(main())


@pytest.mark.parametrize("wait", WAITS)
def test_the_loop_runs_during_a_wait(paused, wait):
    async def main():
        with paused():
            task = asyncio.create_task(WAITS[wait](slowly(opwire.ones(1))))
            for _ in range(5):
                await asyncio.sleep(0.005)
            assert not task.done()
        await task

    asyncio.run(main())


@pytest.mark.parametrize("wait", sorted(WAITS.keys() - {"asarray"}))
def test_a_wait_raises_the_streams_error(remote, wait):
    async def main():
        with pytest.raises(opwire.IndexOutOfRangeError, match=r"opwire\.take\("):
            await WAITS[wait](opwire.take(opwire.ones(3), opwire.asarray([9])))
        await opwire.synchronize_async()

    asyncio.run(main())


def test_each_task_keeps_its_stream_and_its_errors(context):
    async def request(x, index):
        with opwire.Stream() as stream:
            picked = opwire.take(x, opwire.asarray([index]))
            await asyncio.sleep(0)
            assert opwire.current_stream() == stream
            return await picked.item_async()

    async def main():
        x, default = opwire.arange(200), opwire.current_stream()
        answers = await asyncio.gather(*(request(x, n) for n in range(300)), return_exceptions=True)
        assert answers[:200] == list(range(200))
        assert {type(error) for error in answers[200:]} == {opwire.IndexOutOfRangeError}
        assert opwire.current_stream() == default

    asyncio.run(main())


@pytest.mark.parametrize("wait", WAITS)
def test_a_cancelled_wait_leaks_nothing(paused, wait):
    async def main():
        x = opwire.ones(1)
        with paused(), pytest.raises(TimeoutError):
            await asyncio.wait_for(WAITS[wait](slowly(x)), 0.02)
        assert await (x + 1).item_async() == 2

    asyncio.run(main())
    eventually(lambda: opwire.memory_stats()["buffers"] == 0)


def test_a_cancelled_wait_leaves_its_error_for_the_next(paused):
    async def main():
        with paused(), pytest.raises(TimeoutError):
            opwire.take(opwire.ones(3), opwire.asarray([9]))
            await asyncio.wait_for(opwire.synchronize_async(), 0.2)
        with pytest.raises(opwire.IndexOutOfRangeError):
            await opwire.synchronize_async()
        await opwire.synchronize_async()

    asyncio.run(main())


def test_a_cancelled_wait_does_not_hold_up_the_exit(server):
    run_python(f"""
        import asyncio, atexit, contextlib, opwire

        async def main():
            x = opwire.ones((1, 1, 2**19, 16), opwire.float32)
            opwire.nn.scaled_dot_product_attention(x, x, x)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(opwire.synchronize_async(), 0.05)

        def check():
            assert context.status()["queued_batches"], "the exit waited for all of the work"

        context = opwire.connect({server.url!r}, {server.token!r})
        atexit.register(check)
        asyncio.run(main())
    """)
