"""An in-place operator is one step, whatever other threads write."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opwire.torch  # noqa: F401
from tests.client.test_threaded_writes import quick_switches  # noqa: F401

pytestmark = pytest.mark.usefixtures("remote", "quick_switches")

ROWS = 120

WRITES = [
    "x[[row]] = 1",
    "x[rows == row] = 1",
    "x[[row] if row % 2 else row] = ones[0]",
    "x.masked_fill_((rows == row)[:, None], 1)",
    "x.index_add_(0, rows[row, None], ones)",
    "x.scatter_(0, rows[row].expand(1, 4), ones)",
    "x.addr_((rows == row).float(), ones[0])",
    "torch.add(x, (rows == row)[:, None], out=x)",
    "torch._foreach_add_([x], [(rows == row)[:, None]])",
]


@pytest.mark.parametrize("write", WRITES)
def test_threads_that_write_different_rows_lose_nothing(write):
    x, ones = torch.zeros(ROWS, 4).npu(), torch.ones(1, 4).npu()
    names = {"torch": torch, "x": x, "ones": ones, "rows": torch.arange(ROWS).npu()}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: exec(write, {**names, "row": row}), range(ROWS)))
    assert x.tolist() == [[1] * 4] * ROWS


def test_threads_that_first_use_an_empty_tensor_share_its_memory():
    tensors = [torch.empty(4, device="npu") for _ in range(ROWS)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda place: [x[place].fill_(1) for x in tensors], range(4)))
    assert torch.stack(tensors).tolist() == [[1] * 4] * ROWS
