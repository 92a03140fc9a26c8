"""Products of integer matrices. Sums wrap, so narrow results are the low bits of wide ones."""

from collections.abc import Callable

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense, strided
from opwire_kernels.arrays import Array, array_over
from opwire_kernels.cpu.native import MULTIPLIES_QUADS, TILE
from opwire_kernels.cpu.products.contraction import Arithmetic
from opwire_kernels.cpu.products.matrices import plan_matrices
from opwire_kernels.cpu.staging import aligned, staged, wrapped
from opwire_kernels.table import Plan, tuned

_ZEROS = np.zeros(4, np.int8)


def _by_quads(x1: Layout, b: Layout, out: Layout) -> Plan | None:
    """`x1` is contiguous. The panels are raised by 128, which a bias for each row undoes."""
    a = dense(dtypes.float32, (*x1.shape[:-1], x1.shape[-1] // 4))
    excess = dense(dtypes.int32, (*a.shape[:-1], 1))
    zeros = strided(b.dtype, (b.shape[-2], 1), (0, 0))
    plan = plan_matrices(a, b, out, arithmetic=Arithmetic.QUADS, has_bias=True)
    by_zeros = plan_matrices(a, zeros, excess, packs=False, arithmetic=Arithmetic.QUADS)
    if plan is None or by_zeros is None:
        return None
    start = aligned(max(plan.scratch, by_zeros.scratch))

    def with_bias(inner: Callable[..., object]) -> Callable[..., object]:
        def run(a: Array, b: Array, *, out: Array, scratch: Array) -> None:
            bias = array_over(scratch[start:], excess)
            by_zeros.run(a, _ZEROS, out=bias, scratch=scratch)
            inner(a, b, np.negative(bias, out=bias), out=out, scratch=scratch)

        return run

    return wrapped(plan, with_bias)._replace(scratch=start + excess.nbytes)


@tuned(prims.int8_matmul)
def _plan_bytes(x1: Layout, x2: Layout, *, out: Layout) -> Plan | None:
    # Unsigned bytes come here only for results that are bytes too, which signs do not affect.
    b = strided(dtypes.int8, x2.shape, x2.strides)
    sums = out if out.dtype is dtypes.int32 else dense(dtypes.int32, out.shape)
    if MULTIPLIES_QUADS and x1.shape[-1] % 4 == 0:
        a = x1 if x1.contiguous else dense(x1.dtype, x1.shape)
        plan = _by_quads(a, b, sums)
    elif TILE.HAS_SHORTS and x1.shape[-1] % 2 == 0:
        a = dense(dtypes.int16, x1.shape)
        words = dense(dtypes.float32, (*x1.shape[:-1], x1.shape[-1] // 2))
        plan = plan_matrices(words, b, sums, arithmetic=Arithmetic.SHORTS)
    else:
        a = dense(dtypes.float32, x1.shape)
        plan = plan_matrices(a, b, sums, arithmetic=Arithmetic.BYTES)
    return plan and staged(plan, (x1, x2, out), (a, x2, sums))


def _long(x: Layout) -> Layout:
    return x if x.dtype.itemsize == 8 and x.strides[-1] == 1 else dense(dtypes.int64, x.shape)


def _words(x: Layout, dtype: dtypes.DType) -> Layout:
    strides = (*(2 * stride for stride in x.strides[:-1]), 1)
    return strided(dtype, (*x.shape[:-1], 2 * x.shape[-1]), strides)


def plan_integers(x1: Layout, x2: Layout, out: Layout) -> Plan | None:
    if out.dtype.itemsize == 1:
        return _plan_bytes(x1, x2, out=out)
    a, b, sums = planned = [_long(x) for x in (x1, x2, out)]
    scalars = strided(dtypes.float32, a.shape, tuple(2 * stride for stride in a.strides))
    vectors = _words(b, dtypes.float32), _words(sums, dtypes.int32)
    plan = plan_matrices(scalars, *vectors, arithmetic=Arithmetic.LONGS)
    return plan and staged(plan, (x1, x2, out), planned)
