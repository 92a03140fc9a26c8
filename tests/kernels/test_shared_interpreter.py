"""Factorisations through which NumPy would keep the GIL, and so stop the whole server."""

import sys
import threading
import time

import numpy as np
import pytest

from opwire import prims
from opwire.wire.calls import Call
from opwire_kernels.cpu.linalg import lapack
from opwire_kernels.table import plan_call
from tests.kernels.guarded import layout_of

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(lapack, "THREADS", 64)


def matrices(shape, dtype=np.float64):
    real, imag = np.random.default_rng(0).standard_normal((2, *shape)) / np.sqrt(shape[-1])
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def run(primitive, x, **attrs):
    call = Call(primitive, [layout_of(x)], attrs, None)
    outputs = tuple(np.empty(layout.shape, layout.dtype) for layout in call.outputs)
    out = outputs if len(outputs) > 1 else outputs[0]
    with np.errstate(all="ignore"):
        plan_call(primitive, call.inputs, call.outputs, call.attrs).run(x, out=out)
    return out


def longest_share(function):
    """The most of the function's CPU time that passed between two turns of another thread."""
    clock, done = time.pthread_getcpuclockid(threading.get_ident()), threading.Event()
    readings = [time.clock_gettime(clock)]

    def observe():
        while not done.wait(0.0005):
            readings.append(time.clock_gettime(clock))

    (observer := threading.Thread(target=observe)).start()
    function()
    done.set()
    observer.join()
    gaps = np.diff([*readings, time.clock_gettime(clock)])
    return gaps.max() / gaps.sum()


@pytest.mark.skipif(sys.platform != "linux", reason="reads another thread's clock")
@pytest.mark.parametrize(
    ("primitive", "shape", "attrs"),
    [
        (prims.det, (1200, 1200), {}),
        (prims.slogdet, (1200, 1200), {}),
        (prims.qr, (4000, 300), {"mode": "reduced"}),
        (prims.svd, (4000, 300), {"mode": "values"}),
        (prims.svd, (100_000, 24), {"mode": "values"}),
        (prims.eig, (300, 300), {"vectors": False}),
    ],
)
def test_other_threads_run_meanwhile(primitive, shape, attrs):
    x = matrices(shape)
    run(primitive, x, **attrs)
    assert any(longest_share(lambda: run(primitive, x, **attrs)) < 0.25 for _ in range(50))


@pytest.mark.parametrize("dtype", DTYPES)
def test_determinants(dtype):
    x = matrices((5, 260, 260), dtype) * 1.65
    x[1], x[2, 7], x[3, 5, 5] = x[0, [1, 0, *range(2, 260)]], 0, np.nan
    wide, rtol = x.astype(np.result_type(x, np.float64)), 1e4 * np.finfo(dtype).eps
    with np.errstate(all="ignore"):
        (signs, logarithms), determinants = np.linalg.slogdet(wide), np.linalg.det(wide)
        determinants = determinants.astype(dtype)
    got_signs, got_logarithms = run(prims.slogdet, x)
    finite = [0, 1, 2, 4]
    np.testing.assert_allclose(got_signs[finite], signs[finite], rtol)
    np.testing.assert_allclose(got_logarithms, logarithms, 0, rtol)
    got = run(prims.det, x)
    np.testing.assert_allclose(got[finite], determinants[finite], rtol)
    assert np.isnan(got[3])


@pytest.mark.parametrize("dtype", DTYPES)
def test_eigenvalues(dtype):
    x = matrices((2, 130, 130), dtype)
    for got, expected in zip(run(prims.eig, x, vectors=False), np.linalg.eigvals(x), strict=True):
        distances = abs(got[:, None] - expected)
        assert max(distances.min(0).max(), distances.min(1).max()) < 1e3 * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2**18, 3), (3, 2**18), (2**21, 1)])
def test_thin_matrices(shape, dtype):
    x, tolerance = matrices(shape, dtype), 1e3 * np.finfo(dtype).eps
    np.testing.assert_allclose(run(prims.svd, x, mode="values"), np.linalg.svdvals(x), tolerance)
    q, r = run(prims.qr, x, mode="reduced")
    np.testing.assert_allclose(q @ r, x, 0, tolerance * abs(x).max())
