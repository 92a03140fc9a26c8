"""Triangular systems."""

from opwire.prims.core import primitive
from opwire.prims.layout import Spec
from opwire.prims.linalg import solve


@primitive(work=lambda x1, x2, *, out, **_: out.size * x1.shape[-1])
def solve_triangular(x1: Spec, x2: Spec, *, upper: bool, unit: bool) -> Spec:
    """As `solve`, reading one triangle of `x1`, whose diagonal counts as ones if `unit`.

    A zero on the diagonal gives infinities or NaN.
    """
    return solve.infer([x1, x2], {})[0]
