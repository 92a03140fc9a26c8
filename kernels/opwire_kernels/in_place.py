"""Which primitives may be given an output that is the very memory of an input."""

from collections.abc import Collection, Sequence

from opwire import prims
from opwire.prims.core import Primitive

# An integer power can raise halfway through, and the others' kernels read an input after a write.
_NOT_IN_PLACE = {prims.pow, prims.floor_divide, prims.expm1, prims.log1p, prims.tanh}

# For each output, the inputs that it may be. All the kernels of a primitive listed here must allow
# that, and must raise before their first write if they raise at all.
IN_PLACE: dict[Primitive, Sequence[Collection[int]]] = {
    **{primitive: [{0, 1}] for primitive in prims.ELEMENTWISE if primitive not in _NOT_IN_PLACE},
    prims.where: [{1, 2}],
    prims.scatter: [{0}],
    prims.addr: [{3}],
    prims.im2col: [()],
    prims.adam_step: [{0}, {1}, {2}],
}
