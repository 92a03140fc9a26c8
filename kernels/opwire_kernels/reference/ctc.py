import numpy as np

from opwire import prims
from opwire_kernels.arrays import Array
from opwire_kernels.reference.stoppable import checked
from opwire_kernels.table import kernel


@kernel(prims.ctc_paths, temporaries=lambda _, skips, *, out: 32 * skips.size)
def ctc_paths(emitted: Array, skips: Array, *, out: Array) -> None:
    out[0], out[0, :, 0] = -np.inf, 0
    for frame, before, after in checked(zip(emitted, out, out[1:], strict=False)):
        arriving = before.copy()
        arriving[:, 1:] = np.logaddexp(before[:, 1:], before[:, :-1])
        skipping = before[:, :-2] + skips[0, :, 2:]
        arriving[:, 2:] = np.logaddexp(arriving[:, 2:], skipping)
        after[...] = arriving + frame
