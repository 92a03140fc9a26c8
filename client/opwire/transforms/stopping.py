"""`stop_gradient`."""

from typing import Any

from opwire.array_api.detached import DetachedFloat
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import innermost
from opwire.transforms.batching import Batched
from opwire.transforms.forward import Varying
from opwire.transforms.trees import map_leaves


def stop_gradient(x: Any) -> Any:
    """A copy of a tensor, or of a tree of them, that is a constant to every derivative."""
    return map_leaves(_detached, x)


def _detached(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x.real if isinstance(x, DetachedFloat) else x
    trace = innermost([x])
    tracer = trace and trace.tracer_of(x)
    if isinstance(tracer, Varying):
        return _detached(tracer.primal)
    if isinstance(tracer, Batched):
        return tracer.trace.join(_detached(tracer.value))
    return x.copy()
