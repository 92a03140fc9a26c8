"""Activations."""

from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import require_choice
from opwire.array_api.promotion import cast
from opwire.mindspore.dtype import float32
from opwire.mindspore.functions.registry import OPERATORS
from opwire.mindspore.initializers import initializer
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.simple import REQUIRED, layer
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import Tensor, lifted


class PReLU(Cell):
    def __init__(self, channel: int = 1, w: Any = 0.25) -> None:
        super().__init__()
        slopes = Tensor(w, float32) if isinstance(w, list) else w
        self.w = Parameter(initializer(slopes, channel), name="a")

    @lifted
    def construct(self, x: xp.Tensor) -> xp.Tensor:
        return nn.prelu(x, cast(self.w.to_opwire(), x.dtype))


def _gelu(x: xp.Tensor, approximate: bool | str) -> xp.Tensor:
    return nn.gelu(x, "none" if approximate in (False, "none") else "tanh")


CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        PReLU,
        layer("CELU", nn.celu, alpha=1.0),
        layer("ELU", nn.elu, alpha=1.0),
        layer("FastGelu", OPERATORS["fast_gelu"]),
        layer("GELU", _gelu, approximate=True),
        layer("GLU", nn.glu, axis=-1),
        layer("HShrink", OPERATORS["hardshrink"], lambd=0.5),
        layer("HSigmoid", nn.hardsigmoid),
        layer("HSwish", nn.hardswish),
        layer("Hardtanh", nn.hardtanh, min_val=-1.0, max_val=1.0),
        layer("LeakyReLU", nn.leaky_relu, alpha=0.2),
        layer("LogSigmoid", nn.logsigmoid),
        layer("LogSoftmax", OPERATORS["log_softmax"], axis=-1),
        layer("Mish", nn.mish),
        layer("ReLU", nn.relu),
        layer("ReLU6", nn.relu6),
        layer("SeLU", nn.selu),
        layer("SiLU", nn.silu),
        layer("Sigmoid", nn.sigmoid),
        layer("SoftShrink", OPERATORS["softshrink"], lambd=0.5),
        layer("Softmax", OPERATORS["softmax"], axis=-1),
        layer("Softmax2d", lambda x: nn.softmax(x, -3)),
        layer("Softmin", lambda x, axis: nn.softmax(-x, axis), axis=-1),
        layer("Softsign", nn.softsign),
        layer("Tanh", nn.tanh),
        layer("Tanhshrink", lambda x: x - nn.tanh(x)),
        layer(
            "Threshold",
            lambda x, threshold, value: xp.where(x > threshold, x, value),
            threshold=REQUIRED,
            value=REQUIRED,
        ),
    )
}

_BY_NAME = {name.lower(): cls for name, cls in CLASSES.items()} | {"fast_gelu": CLASSES["FastGelu"]}


def get_activation(name: Any, prim_name: str | None = None) -> Any:
    """The activation of this name. A cell, a function or None is returned as it is."""
    if not isinstance(name, str):
        return name
    require_choice("activation", name.lower(), list(_BY_NAME))
    return _BY_NAME[name.lower()]()
