"""The runtime calls: their lifetimes, copies and refusals."""

import numpy as np
import pytest

import opwire
from opwire import aclnn
from opwire.aclnn import rt, util
from tests.aclnn.steps import (
    ON_DEVICE,
    TO_DEVICE,
    TO_HOST,
    assert_fails,
    copied_in,
    copied_out,
    ok,
    view,
)
from tests.helpers import run_python


def test_the_order_of_a_fresh_process():
    printed = run_python("""
        from opwire import aclnn
        from opwire.aclnn import rt
        print(aclnn.finalize(), aclnn.init(), aclnn.init(), rt.malloc(8, 0)[1], rt.set_device(1))
        print(rt.set_device(0), rt.reset_device(0), rt.create_stream()[1])
        print(aclnn.finalize(), aclnn.finalize())
    """)
    assert printed == "100001 0 100002 107002 107001\n0 0 107002\n0 100037\n"


def test_every_kind_of_copy(every_device):
    host, stream = ok(rt.malloc_host(8)), ok(rt.create_stream())
    pointer = ok(rt.malloc(8, 0))
    ok(rt.memcpy(host, 8, util.bytes_to_ptr(b"..abcdefgh") + 2, 8, 0))
    ok(rt.memcpy_async(pointer, 8, host, 8, TO_DEVICE, stream))
    ok(rt.memcpy_async(pointer + 1, 7, pointer, 4, ON_DEVICE, stream))
    ok(rt.memcpy_async(host + 2, 6, pointer, 6, TO_HOST, stream))
    ok(rt.synchronize_stream(stream))
    assert util.ptr_to_bytes(host, 8) == b"abaabcdf"
    ok(rt.free_host(host))
    with pytest.raises(ValueError, match="not live host memory"):
        util.ptr_to_bytes(host, 8)


def test_a_copy_longer_than_one_piece(device):
    data = np.arange(9_000_001, dtype=np.int32)
    assert np.array_equal(copied_out(copied_in(data), data.shape, data.dtype), data)


def test_bad_copies_touch_nothing(every_device):
    pointer, freed = copied_in(np.ones(8, np.uint8)), ok(rt.malloc(8, 0))
    ok(rt.free(freed))
    data = bytearray(16)
    host = util.bytes_to_ptr(data)
    for arguments, status, reason in [
        ((None, 8, host, 8, TO_DEVICE), 100000, "dst is null"),
        ((pointer, 8, host, 0, TO_DEVICE), 100000, "count is 0"),
        ((pointer, 4, host, 8, TO_DEVICE), 100000, "count is 8"),
        ((pointer, 8, host, 8, 8), 100000, "kind is 8"),
        ((pointer + 1, 8, host, 8, TO_DEVICE), 100000, "outside its allocation"),
        ((pointer, 8, host + 9, 8, TO_DEVICE), 100000, "outside its allocation"),
        ((host, 16, pointer, 9, TO_HOST), 100000, "outside its allocation"),
        ((util.bytes_to_ptr(bytes(8)), 8, pointer, 8, TO_HOST), 100000, "read-only"),
        ((pointer, 8, freed, 8, ON_DEVICE), 107000, "not live device memory"),
        ((pointer, 8, host, 8, TO_HOST), 107000, "not live host memory"),
    ]:
        assert_fails(rt.memcpy(*arguments), status, reason)
    assert data == bytes(16)
    assert copied_out(pointer, 8, np.uint8).all()


def test_a_view_takes_any_format_that_does_not_block_its_memory(device):
    pointer = ok(rt.malloc(24, 0))

    def described(number):
        return aclnn.aclCreateTensor((1, 2, 3), 3, 0, None, 0, number, None, 0, pointer)

    assert [n for n in range(48) if described(n)] == [0, 1, 2, 16, 27, 30, 35, 47]


def test_a_view_has_to_fit_its_allocation(device):
    pointer = ok(rt.malloc(24, 0))
    assert view(pointer, (2, 3)) is not None
    for arguments, reason in [
        ((pointer, (7,)), "bytes 0 to 28"),
        ((pointer + 4, (2, 3)), "bytes 4 to 28"),
        ((pointer, (2, 3), (4, 1)), "bytes 0 to 28"),
        ((pointer, (2,), (-1,)), "bytes -4 to 4"),
        ((pointer, (), None, 6), "bytes 24 to 28"),
        ((pointer, (-1,)), "negative extent"),
        ((pointer, (1,), None, 0, aclnn.ACL_DT_UNDEFINED), "dataType is -1"),
        ((None, (1,)), "tensorData is null"),
    ]:
        assert view(*arguments) is None
        assert reason in aclnn.aclGetRecentErrMsg()


def test_allocation_and_release(every_device):
    assert_fails(rt.malloc(0, 0), 100000, "size is 0")
    assert_fails(rt.malloc(8, 8), 100000, "policy is 8")
    assert_fails(rt.malloc(2**45, 0), 207001, "memory limit")
    assert_fails(rt.malloc(2**63, 0), 207001, "no allocation is larger")
    pointer = ok(rt.malloc(4096, 0))
    described = [view(x, (4,)) for x in (pointer, ok(rt.malloc(4096, 0)))]
    assert_fails(rt.free(pointer + 8), 107000, "allocation's start")
    ok(rt.free(pointer))
    assert_fails(rt.free(pointer), 107000, "not live")
    assert opwire.memory_stats()["allocated_bytes"] == 4096
    ok(rt.reset_device(0))
    assert opwire.memory_stats()["allocated_bytes"] == 0
    assert all(described)


def test_unknown_handles(device):
    stream, event = ok(rt.create_stream()), ok(rt.create_event())
    assert_fails(rt.record_event(stream, event), 107000, "not known")
    ok(rt.destroy_stream(stream))
    ok(rt.destroy_event(event))
    for call, handle in [(rt.synchronize_stream, stream), (rt.destroy_event, event)]:
        assert_fails(call(handle), 107000, "not known")


def test_an_unfinished_event_cannot_be_timed(device):
    event, square = ok(rt.create_event()), opwire.ones((1000, 1000))
    for _ in range(8):
        square = square @ square / 1000
    ok(rt.record_event(event, 0))
    _, status = rt.event_elapsed_time(event, event)
    assert status == 507006
    ok(rt.synchronize_event(event))
    assert ok(rt.event_elapsed_time(event, event)) == 0


def test_an_event_is_complete_once_its_stream_is_synchronized(every_device):
    event, pointer = ok(rt.create_event()), ok(rt.malloc(2**20, 0))
    for _ in range(100):
        ok(rt.memcpy_async(pointer, 2**19, pointer + 2**19, 2**19, ON_DEVICE, 0))
        ok(rt.record_event(event, 0))
        ok(rt.synchronize_stream(0))
        assert ok(rt.query_event_status(event)) == 1
