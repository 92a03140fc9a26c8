"""Optimiser steps, each of which reads and writes its tensors once."""

from opwire.prims import dtypes
from opwire.prims.core import (
    primitive,
    require_broadcasts_to,
    require_dtype,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Spec
from opwire.prims.work import one_pass


@primitive(work=one_pass, in_place=[{0}, {1}, {2}])
def adam_step(
    var: Spec,
    m: Spec,
    v: Spec,
    grad: Spec,
    beta1: Spec,
    beta2: Spec,
    epsilon: Spec,
    step_size: Spec,
    grad_scale: Spec,
    penalty: Spec,
    decay: Spec,
    *,
    nesterov: bool,
) -> tuple[Spec, Spec, Spec]:
    """The new var, m and v, each rounded once. Callers fold bias correction into the numbers.

        g = grad_scale·grad + penalty·var
        m = beta1·m + (1 - beta1)·g
        v = beta2·v + (1 - beta2)·g²
        var = var - (step_size·m / (√v + epsilon) + decay·var)

    With `nesterov` the last line has beta1·m + (1 - beta1)·g for m. A `penalty` or `decay` of zero
    drops its term. The numbers are float64, since 1 - beta2 would lose four digits in float32.
    """
    for name, x in {"var": var, "m": m, "v": v, "grad": grad}.items():
        require_dtype(name, x, dtypes.FLOATING)
        require_shape(name, x, var.shape)
    require_same_dtype(m=m, v=v)
    for number in (beta1, beta2, epsilon, step_size, grad_scale, penalty, decay):
        require_dtype("a hyperparameter", number, frozenset({dtypes.float64}))
        require_broadcasts_to("a hyperparameter", number, var.shape)
    return var, m, v
