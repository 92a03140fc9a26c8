"""Which calls a formula can hold, and the functions of csrc/term.h that carry them out."""

from collections.abc import Sequence

from opwire import prims
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout
from opwire_kernels.cpu.native import NEST_RANK, TERMS
from opwire_kernels.cpu.nests import ELEMENT_TYPES, NEST_DTYPES, memory_order

# These run as formulas whether they are fused or not, and so give the same bits.
MAPPED = frozenset(
    {primitive for primitive in prims.ELEMENTWISE if primitive.name in TERMS}
    | {prims.where, prims.leaky_relu, prims.elu, prims.activation_jacobian, prims.standardize}
)
# These only round. Alone, they have kernels of their own.
CONVERSIONS = frozenset({prims.copy, prims.cast})

# Functions whose cost for an element is several times that of moving it.
_COSTLY = frozenset(
    {"exp", "log", "elu", "tanh", "sigmoid", "softplus", "silu", "mish", "gelu", "gelu_tanh"}
    | {"erf", "erfc", "sin", "cos", "pow", "expm1", "log1p", "hypot", "logaddexp"}
    | {"floor_divide", "remainder"}
)


def cost_of(function: str) -> int:
    return 4 if function.removesuffix("_slope") in _COSTLY else 1


def is_mapped(primitive: Primitive, inputs: Sequence[Layout]) -> bool:
    if primitive is prims.pow and inputs[1].lowest != inputs[1].highest:
        return False  # its function takes one exponent for all
    # Booleans are only the result of a comparison, or the condition of `where`.
    floats = inputs[primitive is prims.where :]
    return primitive in MAPPED and all(x.dtype in NEST_DTYPES for x in floats)


def is_term(primitive: Primitive, inputs: Sequence[Layout], out: Layout) -> bool:
    # With more axes, the call alone might go to the reference kernel.
    if not out.size or sum(extent > 1 for extent in out.shape) > NEST_RANK:
        return False
    if primitive not in CONVERSIONS:
        return is_mapped(primitive, inputs)
    (x,) = inputs
    # The kernels for copies are better at reordering.
    inner = [x.strides[axis] for axis in memory_order(out) if out.shape[axis] > 1][-1:]
    return x.dtype in ELEMENT_TYPES and out.dtype in NEST_DTYPES and set(inner) <= {0, 1}
