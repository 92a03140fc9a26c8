import numpy as np

from opwire import prims
from opwire_kernels.arrays import Array
from opwire_kernels.reference.stoppable import checked
from opwire_kernels.table import kernel


@kernel(prims.congruential_walk, temporaries=lambda state, **_: 4 * state.nbytes)
def congruential_walk(
    state: Array, *, out: Array, steps: int, factor: float, increment: float, modulus: float
) -> None:
    for step in checked(range(steps)):
        state = np.abs(factor * state + increment - modulus * np.floor(state * (factor / modulus)))
        out[..., step, :] = state
