import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwire

ROWS = 300

WRITES = [
    "x[[row]] = 1",
    "x[rows == row] = 1",
    "x += (rows == row)[:, None]",
    "x[row] += 1",
    # A plain write must not fall between another thread's read and its write.
    "x[[row] if row % 2 else row] = 1",
]


@pytest.fixture
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("write", WRITES)
def test_threads_that_write_different_rows_lose_nothing(remote, quick_switches, write):
    x, rows = opwire.zeros((ROWS, 4)), opwire.arange(ROWS)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: exec(write, {"x": x, "rows": rows, "row": row}), range(ROWS)))
    np.testing.assert_array_equal(x.numpy(), np.ones((ROWS, 4)))


def test_two_failures_before_one_wait_raise_once(context):
    bad = opwire.asarray([7]) + 0
    x, y = opwire.zeros(3), opwire.zeros(3)
    loss = x[bad]
    y[bad] = 1
    with pytest.raises(IndexError):
        loss.tolist()
    assert (y + 1).tolist() == [1, 1, 1]
