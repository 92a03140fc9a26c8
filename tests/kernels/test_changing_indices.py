"""Kernels stay inside their buffers even if the places that they read keep changing.

The engine orders streams so that this cannot happen; these tests are the second line.
"""

import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from opwire import prims
from opwire.wire.calls import Call
from opwire_kernels.table import plan_call
from tests.kernels.guarded import _between_guards, _run, layout_of

WILD = [-1e30, 1e30, np.nan, np.inf, -1, 7, 31.5, 2**31, 500]
WINDOWS = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}


def ones(*shape):
    return np.ones(shape, np.float32)


def regions():
    return np.tile(np.float32([1, 2, 2, 20, 20]), (64, 1))


IMAGES = ones(2, 16, 32, 32)
# The primitive, its operands, the position of the one that changes, and its attributes.
CASES = [
    (prims.gather, [ones(50, 64), np.zeros(4000, np.int64)], 1, {"axis": 0}),
    (prims.gather_slots, [ones(5, 10, 64), np.zeros(4000, np.int64)], 1, {}),
    (prims.scatter_slots, [ones(5, 10, 64), ones(4000, 64), np.zeros(4000, np.int64)], 2, {}),
    (prims.embedding_bag, [ones(50, 70), ones(400, 4), np.zeros((400, 4), np.int64)], 2, {}),
    (prims.gather_along, [ones(50, 64), np.zeros((400, 64), np.int64)], 1, {"axis": 0}),
    (
        prims.scatter_along,
        [ones(50, 9), ones(900, 9), np.zeros((900, 1), np.int64)],
        2,
        {"axis": 0, "mode": "add"},
    ),
    (
        prims.scatter,
        [ones(50), ones(9000), np.zeros(9000, np.int64)],
        2,
        {"axis": 0, "mode": "add"},
    ),
    *(
        (prims.roi_pool, [IMAGES, regions()], 1, {"bins": (4, 4), "method": method, "samples": 0})
        for method in ("bilinear", "position_sensitive")
    ),
    (
        prims.roi_spread,
        [ones(64, 16, 4, 4), regions()],
        1,
        {"shape": IMAGES.shape, "method": "bilinear", "samples": 0},
    ),
    *(
        (
            prims.deform_conv,
            [x.astype(dtype) for x in (IMAGES, ones(2, 2, 1, 3, 3, 32, 32), ones(4, 16, 3, 3))],
            1,
            {**WINDOWS, "groups": 1},
        )
        for dtype in (np.float32, np.float64)
    ),
    (prims.searchsorted, [ones(500), ones(9000)], 0, {"side": "right"}),
    (prims.flat_nonzero, [np.ones(200_000, bool)], 0, {"count": 1000}),
    *(
        (
            prims.csr_matmul,
            [
                ones(4000),
                np.zeros(4000, np.int32),
                np.arange(0, 4001, 40, dtype=np.int32),
                ones(50, 64),
            ],
            position,
            {},
        )
        for position in (1, 2)
    ),
    *(
        (
            prims.attention,
            [IMAGES] * 3 + [np.full((2, 32), x) for x in (0, 32)],
            position,
            {"scale": 1.0},
        )
        for position in (3, 4)
    ),
    (prims.max_pool_scatter, [IMAGES, IMAGES], 0, {**WINDOWS, "window": (3, 3)}),
    (prims.max_pool_gather, [IMAGES, IMAGES], 0, {**WINDOWS, "window": (3, 3)}),
    *(
        (
            prims.nms,
            [ones(4, 500, sides), ones(4, 500), ones(4) / 2, ones(4) / 2],
            changing,
            {"limit": 100, "inclusive": False},
        )
        for sides, changing in [(4, 0), (5, 0), (4, 1)]
    ),
]


@contextmanager
def changing(array):
    rng, stop = np.random.default_rng(0), threading.Event()
    values = WILD if array.dtype.kind == "f" else [-(10**6), 10**6, 50, -51, 49]
    states = [array.copy(), array.copy(), *(rng.choice(values, array.shape) for _ in range(2))]

    def change():
        while not stop.is_set():
            array[...] = states[rng.integers(len(states))]

    interval, thread = sys.getswitchinterval(), threading.Thread(target=change)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    ("primitive", "arrays", "position", "attrs"), CASES, ids=[x[0].name for x in CASES]
)
def test_changing_indices_never_lead_outside(primitive, arrays, position, attrs):
    arrays = list(map(_between_guards, arrays))
    call = Call(primitive, list(map(layout_of, arrays)), attrs, None)
    plan = plan_call(primitive, call.inputs, call.outputs, call.attrs)
    with changing(arrays[position]):
        for _ in range(20):
            with suppress(IndexError, ValueError):
                _run(plan, call, arrays)  # which checks the guard regions
