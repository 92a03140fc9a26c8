"""A fused primitive's composite form: the same values from other primitives."""

from collections.abc import Callable
from typing import Any

from opwire.array_api.dispatch import COMPOSITES, decomposed
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.transforms.batching import BATCH_RULES, Batch, vmap
from opwire.transforms.forward import JVP_RULES, Rule, jvp
from opwire.transforms.rules.families import Tangents


def composite(primitive: Primitive) -> Callable[[Rule], Rule]:
    """Register `form(*inputs, **attrs)`, which returns the output or a tuple, in any dtypes.

    It stands in for whichever the primitive lacks: a kernel, a jvp rule or a batching rule.
    """

    def register(form: Rule) -> Rule:
        def derivative(tangents: Tangents, *inputs: Tensor, out: Any, **attrs: Any) -> Any:
            moving = [place for place, tangent in enumerate(tangents) if tangent is not None]
            is_single = isinstance(out, Tensor)
            outputs = [out] if is_single else out

            def of_moving(*values: Tensor) -> list[Tensor]:
                operands = dict(enumerate(inputs)) | dict(zip(moving, values, strict=True))
                found = form(*operands.values(), **attrs)
                pairs = zip([found] if is_single else found, outputs, strict=True)
                return [cast(x, y.dtype) for x, y in pairs if y.dtype in dtypes.INEXACT]

            _, found = jvp(of_moving, [inputs[i] for i in moving], [tangents[i] for i in moving])
            each = [found.pop(0) if y.dtype in dtypes.INEXACT else None for y in outputs]
            return each[0] if is_single else each

        def batched(batch: Batch, *inputs: Tensor, **attrs: Any) -> Any:
            axes = tuple(0 if has_axis else None for has_axis in batch.has_axis)
            return vmap(lambda *each: decomposed(primitive, each, attrs), axes)(*inputs)

        COMPOSITES[primitive] = form
        JVP_RULES.setdefault(primitive, derivative)
        BATCH_RULES.setdefault(primitive, batched)
        return form

    return register
