"""Products with sparse matrices."""

from opwire.prims import dtypes
from opwire.prims.core import (
    primitive,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Spec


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
