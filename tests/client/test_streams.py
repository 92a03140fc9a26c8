from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwire
from tests.helpers import slowly


def bad_gather(x):
    return x[opwire.asarray([99])]


def test_a_tensor_used_across_streams_keeps_program_order(context):
    first, second = opwire.Stream(), opwire.Stream()
    x = opwire.ones(4)
    with first:
        x += slowly(x)
    with second:
        after_write = x * 1
        read_late = slowly(opwire.zeros(4)) + x
    with first:
        x[...] = 50
    assert [y.tolist()[0] for y in (after_write, read_late, x)] == [2, 2, 50]


def test_streams_that_only_share_inputs_do_not_wait_for_each_other(context):
    x, busy = opwire.ones(4), opwire.Stream()
    with busy:
        for _ in range(20):
            slowly(x)
    assert (x + 1).tolist() == [2] * 4
    assert not busy.query()
    busy.synchronize()
    assert busy.query()


def test_events_order_and_time_streams(context):
    first, second = opwire.Stream(), opwire.Stream()
    start, middle, end = (opwire.Event(enable_timing=True) for _ in range(3))
    assert middle.query()
    with first:
        assert opwire.current_stream() == first
        start.record()
        slowly(opwire.ones(1))
        middle.record()
    second.wait_event(middle)
    end.record(second)
    end.synchronize()
    assert middle.query()
    assert 0 < start.elapsed_time(middle) <= start.elapsed_time(end)


def test_a_late_error_names_the_line_and_raises_once(context):
    x = opwire.arange(3)
    failed = bad_gather(x)
    with pytest.raises(opwire.IndexOutOfRangeError, match=r"(?s)index 99 .*return x\[opwire"):
        x.numpy()
    assert x.tolist() == [0, 1, 2]
    with pytest.raises(IndexError):
        (failed + 1).numpy()
    opwire.synchronize()


def test_an_error_stays_on_its_stream_until_someone_waits_for_it(context):
    x, side = opwire.arange(3), opwire.Stream()
    for wait in (side.synchronize, opwire.synchronize, lambda: side.record_event().synchronize()):
        with side:
            bad_gather(x)
        assert x.tolist() == [0, 1, 2]
        with pytest.raises(IndexError):
            wait()
        wait()


@pytest.mark.parametrize("length", [3, 100_000])
def test_a_skipped_write_raises_once_on_whichever_stream_reads_next(context, length):
    x = opwire.zeros(length)
    with opwire.Stream():
        x[opwire.asarray([0, length])] = 1
    with pytest.raises(IndexError):
        (x + 1).numpy()
    assert not x.numpy().any()
    opwire.synchronize()


def test_writing_a_result_that_has_already_failed_raises_again(context):
    x = opwire.zeros(1)
    failed = bad_gather(x)
    with pytest.raises(IndexError):
        opwire.synchronize()
    x += failed
    with pytest.raises(IndexError):
        x.numpy()
    assert x.tolist() == [0]


def test_threads_share_a_context_without_sharing_errors(context):
    weights = opwire.arange(64.0)

    def work(number):
        total = opwire.zeros(64)
        for step in range(60):
            total += weights * number
            if number == 0:
                with pytest.raises(IndexError):
                    bad_gather(total).numpy()
            elif step % 7 == 0:
                assert float(total[1]) == number * (step + 1)
        return opwire.asarray(np.tile(total.numpy(), 3000)).numpy()[:64]

    with ThreadPoolExecutor(8) as pool:
        for number, total in enumerate(pool.map(work, range(8))):
            np.testing.assert_array_equal(total, np.arange(64) * number * 60)


def test_far_more_calls_than_the_credit_allows(context):
    x = opwire.zeros(())
    for _ in range(20_000):
        x = x + 1
    assert float(x) == 20_000


def test_an_event_has_happened_once_its_stream_is_synchronized(remote):
    x = opwire.ones(100_000)
    for _ in range(300):
        x = x + 1
        event = opwire.current_stream().record_event()
        opwire.current_stream().synchronize()
        assert event.query()
