"""Which calls a fused kernel can hold, and the functions of csrc/op.h that carry them out."""

from collections.abc import Sequence

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout, axes_by_stride
from opwire_kernels.cpu.native import NEST_RANK, OPS
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, ELEMENT_TYPES, NEST_DTYPES, in_precision

# Fused kernels carry these out for every dtype that they take.
LAYER_OPS = frozenset({prims.leaky_relu, prims.elu, prims.activation_jacobian, prims.standardize})
# These run as fused kernels whether they are fused or not, and so give the same bits.
MAPPED = frozenset(
    {primitive for primitive in prims.ELEMENTWISE if primitive.name in OPS}
    | {prims.where, *LAYER_OPS}
)
# These only round. Alone, most have kernels of their own.
CONVERSIONS = frozenset({prims.copy, prims.cast, prims.saturate})
# What a fused kernel can convert to each dtype.
_SOURCES = dict.fromkeys(dtypes.FLOATING, frozenset(ELEMENT_TYPES) | dtypes.FLOAT8)
_SOURCES |= dict.fromkeys(dtypes.FLOAT8, frozenset(NEST_DTYPES))
_SOURCES[dtypes.float64] = frozenset(ALL_ELEMENT_TYPES) - dtypes.HALF
# Only on their way into a sum, which counts them.
_SOURCES[dtypes.int64] = dtypes.BOOLEAN

# Functions whose cost for an element is several times that of moving it.
_COSTLY = frozenset(
    {"exp", "log", "elu", "tanh", "sigmoid", "softplus", "silu", "mish", "gelu", "gelu_tanh"}
    | {"erf", "erfc", "sin", "cos", "pow", "expm1", "log1p", "hypot", "logaddexp"}
    | {"floor_divide", "remainder"}
)


def cost_of(function: str) -> int:
    return 4 if function.removesuffix("_slope") in _COSTLY else 1


def is_mapped(primitive: Primitive, inputs: Sequence[Layout]) -> bool:
    if primitive not in MAPPED:
        return False
    if primitive is prims.pow and inputs[1].lowest != inputs[1].highest:
        return False  # its function takes one exponent for all
    if primitive.name in OPS and in_precision(primitive.name, inputs[-1].dtype) not in OPS:
        return False  # its function is accurate only to float32
    # Booleans are only the result of a comparison, or the condition of `where`.
    floats = inputs[primitive is prims.where :]
    return all(x.dtype in dtypes.FLOATING for x in floats)


def is_op(primitive: Primitive, inputs: Sequence[Layout], out: Layout) -> bool:
    # With more axes, the call alone might go to the reference kernel.
    if not out.size or sum(extent > 1 for extent in out.shape) > NEST_RANK:
        return False
    if primitive not in CONVERSIONS:
        return is_mapped(primitive, inputs)
    (x,) = inputs
    # The kernels for copies are better at reordering.
    inner = [x.strides[axis] for axis in axes_by_stride(out) if out.shape[axis] > 1][-1:]
    sources = NEST_DTYPES if primitive is prims.saturate else _SOURCES.get(out.dtype, ())
    return x.dtype in sources and set(inner) <= {0, 1}
