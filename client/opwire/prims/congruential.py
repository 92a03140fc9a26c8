"""A generator whose whole state is a tensor of floats."""

from opwire.prims import dtypes
from opwire.prims.core import primitive, require_dtype, require_rank
from opwire.prims.layout import Spec
from opwire.prims.work import PER_STEP


@primitive(work=lambda state, *, steps, **_: PER_STEP * steps)
def congruential_walk(
    state: Spec, *, steps: int, factor: float, increment: float, modulus: float
) -> Spec:
    """Each state after each of `steps` steps, on a new axis before the last.

    A step is s ← |factor·s + increment - modulus·⌊s·(factor / modulus)⌋|, with each operation
    rounded to float32.
    """
    require_dtype("state", state, frozenset({dtypes.float32}))
    require_rank("state", state, 1)
    if steps < 0 or not modulus > 0:
        raise ValueError(f"steps is {steps} and modulus is {modulus}; expected positive numbers")
    return Spec(state.dtype, (*state.shape[:-1], steps, state.shape[-1]))
