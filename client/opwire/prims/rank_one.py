"""The rank-one update of a matrix."""

from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes, primitive, require_dtype, require_same_dtype
from opwire.prims.layout import Spec
from opwire.prims.work import one_pass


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
