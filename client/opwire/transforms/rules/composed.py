"""Derivatives that a fused primitive takes from its unfused form."""

from collections.abc import Callable
from typing import Any, TypeAlias

from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Primitive
from opwire.transforms.forward import jvp, jvp_rule
from opwire.transforms.rules.families import Tangents

Formula: TypeAlias = Callable[..., Tensor]


def differentiated_as(primitive: Primitive) -> Callable[[Formula], Formula]:
    """Give a primitive the jvp rule of `formula(*inputs, **attrs)`, whose result may be wider."""

    def register(formula: Formula) -> Formula:
        @jvp_rule(primitive)
        def rule(tangents: Tangents, *inputs: Tensor, out: Tensor, **attrs: Any) -> Any:
            moving = [place for place, tangent in enumerate(tangents) if tangent is not None]

            def of_moving(*values: Tensor) -> Tensor:
                operands = dict(enumerate(inputs)) | dict(zip(moving, values, strict=True))
                return cast(formula(*operands.values(), **attrs), out.dtype)

            return jvp(of_moving, [inputs[i] for i in moving], [tangents[i] for i in moving])[1]

        return formula

    return register
