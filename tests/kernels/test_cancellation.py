"""Long calls stop when they are cancelled, and the cuts that allow it change no result."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

from opwire import complex128, float32, float64, int32, int64, prims
from opwire.wire.calls import Call
from opwire_kernels.arrays import array_over
from opwire_kernels.cancellation import CancelledError, Flag, current_flag
from opwire_kernels.cpu import helpers, stacks
from opwire_kernels.cpu.linalg import triangular
from opwire_kernels.cpu.products import blas
from opwire_kernels.devices import open_device
from opwire_kernels.reference import long_factorizations, stoppable
from tests.kernels.guarded import assert_agrees_with_reference, layout_of, random_array, run_tuned
from tests.operators.table import assert_matches

CPU = open_device("cpu")
# In seconds of this process's CPU time, which a loaded machine does not stretch.
HEAD_START, TO_STOP = 0.05, 1.0 * CPU.threads
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads priorities and /proc")


def ones(*shape, dtype=float32):
    """It takes no memory. Nor do the pages of `zeros`, or of a result, until they are written."""
    return np.broadcast_to(np.ones((), dtype), shape)


def zeros(*shape, dtype=float32):
    return np.zeros(shape, dtype)


def prepared(primitive, *arrays, **attrs):
    call = Call(primitive, list(map(layout_of, arrays)), attrs, None)
    plan = CPU.plan(primitive, call.inputs, call.outputs, call.attrs)
    outputs = tuple(array_over(np.empty(x.nbytes, np.uint8), x) for x in call.outputs)
    memory = np.empty(plan.scratch + 64, np.uint8)
    lent = {"scratch": memory[-memory.ctypes.data % 64 :]} if plan.scratch else {}
    return lambda: plan.run(*arrays, out=outputs if outputs[1:] else outputs[0], **lent)


def started(function):
    flag, outcome = Flag(), Future()

    def run():
        current_flag.set(flag)
        try:
            with np.errstate(all="ignore"):
                outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return flag, outcome


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def sliding(*window):
    rank = len(window)
    return {
        "window": window,
        "stride": (1,) * rank,
        "padding": ((0, 0),) * rank,
        "dilation": (1,) * rank,
    }


def convolution(x, weight):
    attrs = sliding(*weight.shape[2:]) | {"groups": 1}
    del attrs["window"]
    return prepared(prims.conv, x, weight, **attrs)


def attention(queries, keys, dtype=float32, backward=False):
    query, key = ones(1, 1, queries, 16, dtype=dtype), ones(1, 1, keys, 16, dtype=dtype)
    inputs = query, key, key, zeros(1, 1, dtype=int64), np.full((1, 1), keys)
    if not backward:
        return prepared(prims.attention, *inputs, scale=1.0)
    rows = ones(1, 1, queries, dtype=dtype)
    return prepared(prims.attention_backward, query, query, rows, rows, *inputs, scale=1.0)


def recurrence(dtype):
    steps, hidden = 20_000, 2048
    inputs = [(steps, 1, hidden), (1, 1, hidden), (hidden, hidden), (hidden,)]
    attrs = {"cell": "tanh", "slope": 0.0, "reset_first": False, "reverse": False}
    if dtype is float64:
        inputs[0] = (steps // 10, 1, hidden)
    return prepared(prims.recur, *(zeros(*shape, dtype=dtype) for shape in inputs), **attrs)


def suppression(dtype):
    count, limits = 300_000, (np.array(0.5, dtype), np.array(0, dtype))
    boxes, scores = zeros(count, 4, dtype=dtype), ones(count, dtype=dtype)
    return prepared(prims.nms, boxes, scores, *limits, limit=count, inclusive=True)


def sparse_product(dtype):
    count = 2**20
    pattern = zeros(count, dtype=int32), np.array([0, count], int32)
    return prepared(
        prims.csr_matmul, zeros(count, dtype=dtype), *pattern, zeros(1, 2**19, dtype=dtype)
    )


def product(rows, depth, columns, dtype, make=zeros):
    return prepared(prims.matmul, make(rows, depth, dtype=dtype), make(depth, columns, dtype=dtype))


def stack(count, side):
    return np.broadcast_to(np.random.default_rng(0).random((side, side)), (count, side, side))


def channels_last(*shape):
    return np.moveaxis(zeros(*shape), -1, 1)


def half_windows(primitive, x, *others, **attrs):
    return prepared(primitive, x, *others, **sliding(x.shape[2] // 2 + 1), **attrs)


LINE, HALF = 2**21, 2**20
LONG = {
    "float32 product": lambda: product(600, 2**32, 64, float32, ones),
    "float64 product": lambda: product(2048, 2**16, 2048, float64),
    "complex product": lambda: product(2048, 2**15, 2048, complex128),
    "integer product": lambda: product(3, 2**36, 3, int64, ones),
    "convolution": lambda: convolution(zeros(1, 1, LINE), zeros(1, 1, HALF)),
    "Winograd's": lambda: convolution(ones(64, 1024, 64, 64), ones(1024, 1024, 3, 3)),
    "float64 convolution": lambda: convolution(
        ones(512, 32, 256, dtype=float64), ones(1024, 32, 64, dtype=float64)
    ),
    "attention": lambda: attention(64, 2**30),
    "attention's gradient": lambda: attention(2**17, 2**17, backward=True),
    "float64 attention": lambda: attention(2**17, 2**17, float64),
    "recurrence": lambda: recurrence(float32),
    "float64 recurrence": lambda: recurrence(float64),
    "suppression": lambda: suppression(float32),
    "float64 suppression": lambda: suppression(float64),
    "sparse product": lambda: sparse_product(float32),
    "float64 sparse product": lambda: sparse_product(float64),
    "pooling": lambda: half_windows(prims.max_pool, zeros(1, 1, LINE)),
    "pooling of pixels": lambda: half_windows(prims.max_pool, channels_last(1, HALF, 8)),
    "integer pooling": lambda: half_windows(prims.max_pool, zeros(1, 1, LINE, dtype=int32)),
    "pooling's winners": lambda: half_windows(
        prims.max_pool_gather, zeros(1, 1, LINE), zeros(1, 1, LINE)
    ),
    "pooling's gradient": lambda: half_windows(
        prims.max_pool_scatter, zeros(1, 1, LINE), zeros(1, 1, HALF)
    ),
    "pixels' gradient": lambda: half_windows(
        prims.max_pool_scatter, channels_last(1, HALF, 8), channels_last(1, HALF // 2, 8)
    ),
    "sum of a row": lambda: prepared(prims.reduce_sum, ones(2**41), axes=(0,)),
    "sums of columns": lambda: prepared(
        prims.reduce_sum, np.broadcast_to(zeros(64), (2**35, 64)), axes=(0,)
    ),
    "gradient of a scale": lambda: prepared(
        prims.standardize_transpose, ones(2**40), ones(2**40), ones(1), ones(1), axes=(0,), eps=0.0
    ),
    "integer sum": lambda: prepared(prims.reduce_sum, ones(2**41, dtype=int64), axes=(0,)),
    "all": lambda: prepared(prims.reduce_all, ones(2**41, dtype=bool), axes=(0,)),
    "product of a row": lambda: prepared(prims.reduce_prod, ones(2**41), axes=(0,)),
    "the largest few": lambda: prepared(
        prims.argsort, ones(2**36), axis=0, descending=True, count=2
    ),
    "scatter": lambda: prepared(
        prims.scatter,
        zeros(1, HALF),
        ones(HALF, HALF),
        zeros(HALF, dtype=int64),
        axis=0,
        mode="add",
    ),
    "small factorisations": lambda: prepared(prims.svd, stack(2**20, 20), mode="values"),
    "larger factorisations": lambda: prepared(prims.svd, stack(2**16, 99), mode="values"),
    "transforms": lambda: prepared(prims.rfft, ones(2**15, 10007), axes=(1,), norm="backward"),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_call_stops(name):
    flag, outcome = started(LONG[name]())
    begun = time.process_time()
    wait_until(lambda: time.process_time() > begun + HEAD_START or outcome.done())
    flag.set()
    cancelled = time.process_time()
    wait_until(lambda: time.process_time() > cancelled + TO_STOP or outcome.done())
    assert isinstance(outcome.exception(0), CancelledError)


@pytest.fixture
def small_pieces(monkeypatch):
    for module, name, value in (
        (stoppable, "_MOST_PRODUCTS", 2**15),
        (stoppable, "_MOST_TURNS", 50),
        (stoppable, "_MOST_SORTED", 50),
        (stoppable, "_SMALL_SIDE", 8),
        (stoppable, "_SMALL_RESULT", 12),
        (stacks, "_MOST_ELEMENTS", 100),
        (stacks, "_MOST_WORK", 2000),
        (blas, "LONGEST_CALL", 2**13),
        (blas, "_LEAST_TERMS", 64),
        (triangular, "LONGEST_CALL", 1),
        (triangular, "_LEAST_STRIP", 16),
    ):
        monkeypatch.setattr(module, name, value)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("dtype", [float64, int64, np.bool_])
@pytest.mark.parametrize(
    "shapes",
    [
        ((70, 90), (90, 50)),
        ((1, 999), (999, 33)),
        ((33, 999), (999, 1)),
        ((3, 1, 9, 40), (2, 40, 5)),
    ],
)
def test_a_product_in_pieces(shapes, dtype):
    rng = np.random.default_rng(0)
    x1, x2 = (rng.binomial(3, 0.05, shape).astype(dtype) for shape in shapes)
    for a, b in ((x1, x2), (x1.mT.copy().mT, x2.mT.copy().mT)):
        np.testing.assert_array_equal(stoppable.matrix_product(a, b), x1 @ x2)
        if dtype is float64:
            np.testing.assert_array_equal(run_tuned(prims.matmul, a, b)[0], x1 @ x2)


@pytest.mark.usefixtures("small_pieces")
def test_a_triangular_system_in_strips():
    rng = np.random.default_rng(0)
    a, b = np.tril(rng.random((20, 20))) + 5 * np.eye(20), rng.random((20, 70))
    assert_matches(
        run_tuned(prims.solve_triangular, a, b, upper=False, unit=False)[0], np.linalg.solve(a, b)
    )


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 2), (0, 1, 2)])
def test_a_reduction_in_pieces(axes):
    x = np.random.default_rng(0).integers(-99, 99, (7, 31, 5))
    for ufunc in (np.add, np.maximum):
        np.testing.assert_array_equal(
            stoppable.reduced(ufunc, x, axes), ufunc.reduce(x, axes, keepdims=True)
        )


@pytest.mark.usefixtures("small_pieces")
def test_a_sort_in_pieces():
    x = np.random.default_rng(0).choice([np.nan, -np.inf, *range(40)], (3, 1, 777))
    expected = np.sort(x)
    stoppable.sort_rows(x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.usefixtures("small_pieces")
def test_stacks_in_pieces():
    rng = np.random.default_rng(0)
    x = random_array(rng, (3, 1, 7, 4, 4), float64)
    assert_agrees_with_reference(prims.slogdet, x)
    assert_agrees_with_reference(prims.svd, x, mode="full")
    assert_agrees_with_reference(prims.pinv, x, rng.random(x.shape[:-2]) / 2)
    assert_agrees_with_reference(prims.solve, x, random_array(rng, (2, 1, 4, 2), float64))
    assert_agrees_with_reference(prims.rfft, x, axes=(2, 4), norm="ortho")


@pytest.fixture
def children(monkeypatch):
    """Every factorisation counts as long. The list has the processes that they start."""
    made, start = [], subprocess.Popen
    monkeypatch.setattr(long_factorizations, "_LONG_WORK", 0)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: made.append(start(*a, **k)) or made[-1]
    )
    return made


def test_a_long_factorization_gives_numpys_results_and_errors(children):
    x = np.random.default_rng(0).random((9, 5)).T
    got = long_factorizations.linalg(np.linalg.svd, x, full_matrices=False)
    for part, expected in zip(got, np.linalg.svd(x, full_matrices=False), strict=True):
        np.testing.assert_array_equal(part, expected)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        prepared(prims.inv, zeros(3, 3, dtype=float64))()
    square = x[:, :5] + 1j * x[:, 4:]
    assert long_factorizations.linalg(np.linalg.det, square) == np.linalg.det(square)
    assert len(children) == 3


def test_cancellation_kills_a_long_factorization(children):
    flag, outcome = started(prepared(prims.eig, stack(1, 2000), vectors=False))
    wait_until(lambda: children)
    flag.set()
    assert isinstance(outcome.exception(60), CancelledError)
    assert children[0].returncode == -9


@on_linux
def test_a_long_factorization_ends_with_its_parents_pipe(children):
    _, outcome = started(prepared(prims.eig, stack(1, 2000), vectors=False))
    wait_until(lambda: children)
    about = Path(f"/proc/{children[0].pid}/fdinfo/0")
    wait_until(lambda: int(about.read_text().split()[3], 8) & os.O_ASYNC)
    children[0].stdin.close()
    assert isinstance(outcome.exception(60), MemoryError)


@on_linux
@pytest.mark.skipif(helpers.WORKERS < 2, reason="there are no helpers")
def test_abandoned_helpers_are_lowered_and_replaced():
    def each_on_its_own_thread(then):
        together, threads = threading.Barrier(helpers.WORKERS, timeout=60), []

        def piece(_):
            threads.append(threading.current_thread())
            together.wait()
            then()

        flag, outcome = started(lambda: helpers.for_each(iter(range(helpers.WORKERS)), piece))
        wait_until(lambda: len(threads) == helpers.WORKERS)
        return flag, outcome, [thread for thread in threads if thread.name == "opwire-pieces"]

    def priorities(threads):
        return {os.getpriority(os.PRIO_PROCESS, thread.native_id) for thread in threads}

    returned = threading.Event()
    flag, outcome, stuck = each_on_its_own_thread(returned.wait)
    flag.set()
    CPU.abandon(flag)
    assert priorities(stuck) == {19}
    assert all(thread.daemon for thread in stuck)
    _, later, fresh = each_on_its_own_thread(lambda: None)
    later.result(60)
    assert priorities(fresh) == {os.getpriority(os.PRIO_PROCESS, 0)}
    returned.set()
    outcome.result(60)
    wait_until(lambda: not any(thread.is_alive() for thread in stuck))
