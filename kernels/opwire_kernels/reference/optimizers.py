from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire_kernels.arrays import Array, store
from opwire_kernels.table import kernel, wide_copies


@kernel(prims.adam_step, temporaries=wide_copies(12))
def adam_step(*inputs: Array, out: tuple[Array, Array, Array], nesterov: bool) -> None:
    tensors, numbers = inputs[:4], inputs[4:]
    wide: Any = np.float64 if any(x.dtype == dtypes.float64 for x in tensors) else np.float32
    var, m, v, grad = (x.astype(wide, copy=False) for x in tensors)
    beta1, beta2, epsilon, step_size, grad_scale, penalty, decay = (x.astype(wide) for x in numbers)
    rest1, rest2 = (wide(1 - beta) for beta in numbers[:2])
    g = grad_scale * grad + np.where(penalty != 0, penalty * var, 0)
    m = beta1 * m + rest1 * g
    v = beta2 * v + rest2 * g * g
    momentum = beta1 * m + rest1 * g if nesterov else m
    change = step_size * momentum / (np.sqrt(v) + epsilon) + np.where(decay != 0, decay * var, 0)
    # All three are complete before the first write, since the outputs may be the inputs.
    for target, values in zip(out, (var - change, m, v), strict=True):
        store(target, values)
