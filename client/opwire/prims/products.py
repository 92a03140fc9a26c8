"""Products of dense and sparse matrices."""

from opwire.prims import dtypes
from opwire.prims.core import (
    Kind,
    broadcast_shapes,
    primitive,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, Spec
from opwire.prims.work import PER_ELEMENT, one_pass


def _product_shape(x1: Spec, x2: Spec) -> Shape:
    require_same_dtype(x1=x1, x2=x2)
    require_rank("x1", x1, 2)
    require_rank("x2", x2, 2)
    if x1.shape[-1] != x2.shape[-2]:
        raise ValueError(
            f"x1 has shape {x1.shape} and x2 has shape {x2.shape}; "
            f"expected x2 to have {x1.shape[-1]} rows, one for each column of x1"
        )
    batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    return (*batch, x1.shape[-2], x2.shape[-1])


def _matmul_work(x1: Layout, *_: Layout, out: Layout) -> int:
    # Only floating-point products go to BLAS.
    return out.size * x1.shape[-1] * (PER_ELEMENT if out.dtype.kind in "biu" else 1)


@primitive(kind=Kind.PRODUCT, work=_matmul_work, fuses=True)
def matmul(x1: Spec, x2: Spec) -> Spec:
    """(..., M, K) times (..., K, N), with the leading axes broadcast."""
    return Spec(x1.dtype, _product_shape(x1, x2))


@primitive(kind=Kind.PRODUCT, work=_matmul_work, fuses=True)
def biased_matmul(x1: Spec, x2: Spec, bias: Spec) -> Spec:
    """`matmul` of 16-bit floats, plus a bias for each column or one for all, summed in float32.

    The sums are rounded once, to the dtype of the bias: that of the matrices, or float32.
    """
    require_dtype("x1", x1, dtypes.HALF)
    require_dtype("bias", bias, frozenset({x1.dtype, dtypes.float32}))
    shape = _product_shape(x1, x2)
    if bias.ndim:
        require_shape("bias", bias, shape[-1:])
    return Spec(bias.dtype, shape)


@primitive(kind=Kind.PRODUCT, work=_matmul_work)
def int8_matmul(x1: Spec, x2: Spec) -> Spec:
    """`matmul` of int8 operands, summed in int32."""
    require_dtype("x1", x1, frozenset({dtypes.int8}))
    return Spec(dtypes.int32, _product_shape(x1, x2))


@primitive(work=one_pass, in_place=[{3}])
def addr(
    column: Spec, row: Spec, alpha: Spec, base: Spec | None = None, beta: Spec | None = None
) -> Spec:
    """(alpha·column)·row + beta·base, all broadcast, in one pass. Bools use AND and OR."""
    require_dtype("column", column, dtypes.ORDERED)
    require_same_dtype(column=column, row=row, alpha=alpha, base=base, beta=beta)
    if base is not None and beta is None:
        raise ValueError("got base without beta; expected both or neither")
    shapes = [x.shape for x in (column, row, alpha, base, beta) if x is not None]
    return Spec(column.dtype, broadcast_shapes(*shapes))


@primitive(work=lambda values, *_, out: values.size * out.shape[1])
def csr_matmul(values: Spec, indices: Spec, pointers: Spec, b: Spec) -> Spec:
    """Row m is the sum of values[p] · b[indices[p]] over pointers[m] <= p < pointers[m + 1].

    An index outside `b` is an error, as are pointers that do not rise from 0 to len(values).
    """
    require_dtype("values", values, frozenset({dtypes.float32, dtypes.float64}))
    require_same_dtype(values=values, b=b)
    require_dtype("indices", indices, frozenset({dtypes.int32}))
    require_same_dtype(indices=indices, pointers=pointers)
    require_rank("values", values, 1, 1)
    require_shape("indices", indices, values.shape)
    require_rank("b", b, 2, 2)
    if pointers.ndim != 1 or not pointers.size:
        raise ValueError(f"pointers has shape {pointers.shape}; expected (rows + 1,)")
    return Spec(b.dtype, (pointers.size - 1, b.shape[1]))


def _grouped_dtype(x1: Spec, x2: Spec, ends: Spec, widens: bool) -> DType:
    require_dtype("x1", x1, dtypes.HALF if widens else dtypes.FLOATING | {dtypes.int8})
    require_same_dtype(x1=x1, x2=x2)
    require_rank("x1", x1, 2, 2)
    require_dtype("ends", ends, frozenset({dtypes.int32, dtypes.int64}))
    require_rank("ends", ends, 1, 1)
    return dtypes.int32 if x1.dtype is dtypes.int8 else dtypes.float32 if widens else x1.dtype


@primitive(work=lambda x1, *_, out, **__: out.size * x1.shape[1])
def grouped_matmul(x1: Spec, x2: Spec, ends: Spec, *, widens: bool) -> Spec:
    """Each group of rows of (M, K) `x1`, times its own matrix of (groups, K, N) `x2`.

    Group g stops before row `ends[g]`, and rows after the last group give zeros. Ends that fall,
    or lie outside 0 to M, are an error. int8 is summed in int32. With `widens`, the float32 sums
    of 16-bit floats are not rounded.
    """
    dtype = _grouped_dtype(x1, x2, ends, widens)
    require_rank("x2", x2, 3, 3)
    require_shape("x2", x2, (ends.size, x1.shape[1], x2.shape[2]))
    return Spec(dtype, (x1.shape[0], x2.shape[2]))


@primitive(work=lambda x1, x2, *_, out, **__: x1.size * x2.shape[1] + out.size)
def grouped_outer(x1: Spec, x2: Spec, ends: Spec, *, widens: bool) -> Spec:
    """x1ᵀ · x2 for each group of their rows, as (groups, K, N): `grouped_matmul`'s transpose."""
    dtype = _grouped_dtype(x1, x2, ends, widens)
    require_rank("x2", x2, 2, 2)
    require_shape("x2", x2, (x1.shape[0], x2.shape[1]))
    return Spec(dtype, (ends.size, x1.shape[1], x2.shape[1]))


@primitive(work=lambda _, x1, x2, *__, out, **___: x1.size * x2.shape[1] + out.size, in_place=[{0}])
def add_grouped_outer(base: Spec, x1: Spec, x2: Spec, ends: Spec, *, widens: bool) -> Spec:
    """`base` plus `grouped_outer`, which is never held for more than one group at a time."""
    (products,) = grouped_outer.infer([x1, x2, ends], {"widens": widens})
    require_dtype("base", base, dtypes.FLOATING - dtypes.HALF)
    require_same_dtype(base=base, products=products)
    require_shape("base", base, products.shape)
    return base
