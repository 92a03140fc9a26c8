"""The operators over device memory, with streams and events."""

import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import opwire
from opwire import aclnn, asarray
from opwire.aclnn import rt
from tests.aclnn.steps import assert_fails, copied_in, copied_out, ok, run, view
from tests.helpers import slowly

EXAMPLE = Path(__file__).parents[2] / "examples" / "aclnn_sequence.py"
DTYPES = "float32 float16 bfloat16 float64 int8 int16 int32 int64 uint8 bool".split()  # noqa: SIM905


def test_im2col_between_strided_views(every_device):
    image = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    source, target = copied_in(image.T.copy()), copied_in(np.full((5, 16), -1, np.int16))
    out = view(target + 32, (8, 4), (2, 16), 1, aclnn.ACL_INT16)
    arrays = [aclnn.aclCreateIntArray([n, n], 2) for n in (2, 1, 1, 2)]
    run("aclnnIm2col", view(source, (2, 2, 3), (1, 2, 4)), *arrays, out)
    expected = np.full((5, 16), -1, np.int16)
    expected[1:, 1::2].T[...] = torch.nn.functional.unfold(torch.tensor(image), 2, 1, 1, 2).numpy()
    np.testing.assert_array_equal(copied_out(target, (5, 16), np.int16), expected)


@pytest.mark.parametrize("side", [3, 200])
def test_inputs_are_read_before_an_overlapping_output_is_written(every_device, side):
    matrix = np.random.default_rng(0).integers(-9, 9, (side, side)).astype(np.float32)
    pointer = copied_in(matrix)
    column, row = view(pointer, (side,), (side,)), view(pointer, (side,), (-1,), side - 1)
    run("aclnnInplaceAddr", view(pointer, matrix.shape), column, row, 2, 3)
    expected = 2 * matrix + 3 * np.outer(matrix[:, 0], matrix[0, ::-1])
    np.testing.assert_array_equal(copied_out(pointer, matrix.shape), expected)


def test_results_are_written_straight_into_their_targets():
    with opwire.connect("embedded", memory_limit=6 * 2**20):
        matrix, vector = opwire.ones((1024, 1024), "float32"), opwire.ones(1024, "float32")
        opwire.synchronize()
        assert (aclnn.addr_(matrix, vector, vector, 2, 3).numpy() == 5).all()
        image = opwire.ones((256, 33, 33), "float32")
        opwire.synchronize()
        run("aclnnIm2col", image, [2, 2], [1, 1], [0, 0], [1, 1], matrix)
        assert (matrix.numpy() == 1).all()


def test_promotion_is_pytorchs(embedded):
    for first, second in product(DTYPES, repeat=2):
        expected = torch.promote_types(getattr(torch, first), getattr(torch, second))
        vector = opwire.ones(2, second)
        result = aclnn.addr(opwire.ones((2, 2), first), vector, vector, 0)
        assert f"torch.{result.dtype}" == str(expected)


def test_scalars_convert_to_the_compute_type_and_the_result_to_that_of_out(embedded):
    small = asarray([100], "int8")
    assert aclnn.addr(small, small, small, 257, 1).item() == (100 + 100 * 100) % 256
    out = opwire.zeros((1, 2), "int32")
    half = aclnn.aclCreateScalar(aclnn.util.bytes_to_ptr(np.float32(0.5).tobytes()), 0)
    run("aclnnAddr", asarray([1]), asarray([3]), asarray([1, -3], "float16"), None, half, out)
    assert out.tolist() == [[2, -3]]


def test_empty_calls_succeed(device):
    nothing, pair = view(None, (0,)), opwire.ones(2, "float32")
    run("aclnnAddr", pair, nothing, pair, None, None, pair)
    run("aclnnInplaceAddr", view(None, (0, 2)), nothing, pair, None, None)
    images, out = view(None, (0, 1, 2, 2)), view(None, (0, 4, 1))
    run("aclnnIm2col", images, [2, 2], [1, 1], [0, 0], [1, 1], out)
    assert pair.tolist() == [1, 1]


def test_a_repeatable_executor_runs_until_its_memory_is_freed_or_it_is_destroyed(device):
    pointer, vector = ok(rt.malloc(16, 0)), opwire.ones(2, "float32")
    matrix = view(pointer, (2, 2))
    _, executor = ok(aclnn.aclnnInplaceAddrGetWorkspaceSize(matrix, vector, vector, None, None))
    ok(aclnn.aclSetAclOpExecutorRepeatable(executor))
    assert not copied_out(pointer, 4).any()
    for _ in range(3):
        ok(aclnn.aclnnInplaceAddr(None, 0, executor, 0))
    assert copied_out(pointer, 4).tolist() == [3] * 4
    ok(rt.free(pointer))
    assert_fails(aclnn.aclnnInplaceAddr(None, 0, executor, 0), 161002, "has been freed")
    ok(aclnn.aclDestroyAclOpExecutor(executor))
    assert_fails(aclnn.aclnnInplaceAddr(None, 0, executor, 0), 161002, "destroyed")
    ok(aclnn.aclDestroyTensor(matrix))
    assert_fails(aclnn.aclDestroyTensor(matrix), 161002, "destroyed")


def test_an_event_orders_two_streams(every_device):
    first, second = ok(rt.create_stream()), ok(rt.create_stream())
    start, written, end = (ok(rt.create_event()) for _ in range(3))
    pointer, vector = ok(rt.malloc(16, 0)), opwire.ones(2, "float32")
    matrix = view(pointer, (2, 2))
    ok(rt.record_event(start, first))
    run("aclnnAddr", vector, slowly(vector), vector, 1, 2, matrix, stream=first)
    ok(rt.record_event(written, first))
    ok(rt.stream_wait_event(second, written))
    run("aclnnInplaceAddr", matrix, vector, vector, 10, 1, stream=second)
    ok(rt.record_event(end, second))
    ok(rt.synchronize_stream(second))
    assert [ok(rt.query_event_status(event)) for event in (start, written, end)] == [1, 1, 1]
    assert ok(rt.event_elapsed_time(written, end)) >= 0
    np.testing.assert_allclose(copied_out(pointer, 4), 31)


def test_the_example(server, monkeypatch):
    monkeypatch.setenv("OPWIRE_URL", server.url)
    monkeypatch.setenv("OPWIRE_TOKEN", server.token)
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    columns = torch.nn.functional.unfold(torch.arange(12.0).reshape(2, 2, 3), 2, 1, 1, 2)
    expected = torch.addr(columns, torch.arange(8.0), torch.ones(4), alpha=100)
    assert done.stdout == f"{expected.numpy()}\n"
