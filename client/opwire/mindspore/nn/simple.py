"""Layers that only hold settings, each made from a function of its inputs and those settings."""

import inspect
from collections.abc import Callable
from typing import Any

from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.tensors import lifted

# The default of a setting that has none.
REQUIRED: Any = inspect.Parameter.empty


def layer(
    name: str, function: Callable[..., Any], /, base: type[Cell] = Cell, **defaults: Any
) -> Any:
    """A cell class whose constructor takes `defaults`, in order, and keeps them as attributes.

    A call passes its inputs and then those attributes to `function`, as opwire's tensors.
    """
    call, kind = lifted(function), inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [
            inspect.Parameter(key, kind, default=x)
            for key, x in {"self": REQUIRED, **defaults}.items()
        ]
    )

    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"mindspore.nn.{name}: {error}") from None
        base.__init__(self)
        for key, default in defaults.items():
            setattr(self, key, given.get(key, default))

    def construct(self: Any, *inputs: Any, **named: Any) -> Any:
        ordered = [named.pop(key) for key in _INPUT_NAMES if key in named] if named else ()
        return call(*inputs, *ordered, *[getattr(self, key) for key in defaults], **named)

    def extend_repr(self: Any) -> str:
        return ", ".join(f"{key}={getattr(self, key)!r}" for key in defaults)

    initialize.__signature__ = signature  # type: ignore[attr-defined]
    members = {"__init__": initialize, "construct": construct, "extend_repr": extend_repr}
    return type(name, (base,), {**members, "__module__": "opwire.mindspore.nn"})


# What MindSpore calls the inputs of these layers, in their order.
_INPUT_NAMES = ("x", "input", "input_x", "logits", "labels", "label", "target")


def require_rank(layer: Cell, shape: tuple[int, ...], *ranks: int) -> None:
    if len(shape) not in ranks:
        raise ValueError(
            f"mindspore.nn.{layer.cls_name}: the input has shape {shape}; "
            f"expected {' or '.join(map(str, ranks))} axes"
        )
