"""Matrix products as contractions, but for those that OpenBLAS takes."""

import math
from collections.abc import Callable
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, strided
from opwire_kernels.cpu.fused.fused_ops import NO_OPS
from opwire_kernels.cpu.fused.fusions import with_epilogue
from opwire_kernels.cpu.native import LANES, FusedOps
from opwire_kernels.cpu.products.blas import plan_blas
from opwire_kernels.cpu.products.contraction import PANEL, Arithmetic
from opwire_kernels.cpu.products.integer_matmul import plan_integers
from opwire_kernels.cpu.products.matrices import plan_matrices
from opwire_kernels.cpu.products.pairs import can_pair, paired, words_in_place
from opwire_kernels.cpu.products.shallow import plan_shallow
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan

# Pairing the left operand takes a pass of its own, which smaller products do not repay.
_LEAST_PAIRED = 2**16
# NumPy is as quick with fewer products of integers than this, or fewer columns.
_LEAST_INTEGERS, _LEAST_INTEGER_COLUMNS = 2**14, 4
# With up to this many columns and far more rows, the rows go in the lanes.
_FEW_COLUMNS = LANES // 2
# A left operand whose terms are not adjacent is copied, if more columns than this read it.
_COPYING_COLUMNS = 2 * PANEL


def _plan_floats(
    x1: Layout, x2: Layout, out: Layout, *vector: Layout, **settings: Any
) -> Plan | None:
    loaders: list[Callable[..., object]] = []
    depth = x1.shape[-1]
    pairs = can_pair(x1, x1.ndim - 1, or_odd=depth > LANES) and out.size * depth >= _LEAST_PAIRED
    settings["is_odd"] = pairs and depth % 2 == 1
    if pairs and (words := words_in_place(x1, x1.ndim - 1)):
        x1 = a = words
    elif pairs:
        a, loader = paired(x1, x1.ndim - 1)
        loaders.append(loader)
    else:
        a = plain(x1, keeps_strides=abs(x1.strides[-1]) <= 1 or out.shape[-1] <= _COPYING_COLUMNS)
    terms, arithmetic = a, Arithmetic.PAIRS if pairs else Arithmetic.FLOATS
    is_weight = x2.dtype is dtypes.bfloat16 and x2.ndim == 2 and x2.size >= _LEAST_PAIRED
    if is_weight and not pairs and x2.shape[0] % 2 == 0:
        terms = strided(a.dtype, (*a.shape[:-1], a.shape[-1] // 2), (*a.strides[:-1], 2))
        arithmetic = Arithmetic.SPLIT
    plan = plan_matrices(terms, x2, out, arithmetic=arithmetic, **settings)
    return plan and staged(plan, (x1, x2, *vector, out), (a, x2, *map(plain, vector), out), loaders)


def _transposed(x: Layout) -> Layout:
    return x.permuted((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@with_epilogue(prims.matmul)
def _matmul(x1: Layout, x2: Layout, *, out: Layout, epilogue: FusedOps = NO_OPS) -> Plan | None:
    if out.dtype in dtypes.INTEGRAL and out.size * x1.shape[-1] >= _LEAST_INTEGERS:
        return plan_integers(x1, x2, out) if out.shape[-1] >= _LEAST_INTEGER_COLUMNS else None
    if out.dtype not in dtypes.FLOATING:
        return None
    rows, columns, stacked = out.shape[-2], out.shape[-1], math.prod(x2.shape[:-2]) > 1
    # These read a matrix once, with nothing to gain from packing it.
    by_vector = columns == 1 or (rows == 1 and (stacked or columns < LANES))
    # Widening 16-bit operands first is a pass more, but a tile would leave most of its lanes empty.
    by_vector &= out.dtype is dtypes.float32 or rows * columns < LANES
    if out.dtype is dtypes.float64 or by_vector:
        return plan_blas(x1, x2, out) if epilogue is NO_OPS else None
    return plan_shallow(x1, x2, out, epilogue) or _plan_tiles(x1, x2, out, epilogue=epilogue)


@with_epilogue(prims.biased_matmul)
def _biased_matmul(
    x1: Layout, x2: Layout, bias: Layout, *, out: Layout, epilogue: FusedOps = NO_OPS
) -> Plan | None:
    return _plan_tiles(x1, x2, out, bias, has_bias=True, epilogue=epilogue)


def _plan_tiles(x1: Layout, x2: Layout, out: Layout, *bias: Layout, **settings: Any) -> Plan | None:
    spread = plain(*bias).broadcast(out.shape) if bias else None
    # Transposing long rows takes more time than leaving lanes empty does.
    has_long_rows = x1.strides[-1] == 1 and x1.shape[-1] >= 4 * LANES
    if out.shape[-1] > _FEW_COLUMNS or out.shape[-2] < 4 * out.shape[-1] or has_long_rows:
        return _plan_floats(x1, x2, out, *bias, bias=spread, **settings)
    a, b, result = map(_transposed, (x2, x1, out))
    spread = spread and _transposed(spread)
    plan = _plan_floats(a, b, result, *bias, bias=spread, packs=False, **settings)
    return plan and plan._replace(
        run=lambda x1, x2, *bias, out, **rest: plan.run(x2.mT, x1.mT, *bias, out=out.mT, **rest)
    )
