"""Checks and normal forms for the arguments that many functions share."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from opwire.array_api.tensor import Axes
from opwire.prims.layout import Shape
from opwire.runtime.context import Context
from opwire.runtime.current import current_context


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None


def at_least(least: int, name: str, value: Any) -> int:
    if (number := integer(name, value)) < least:
        raise ValueError(f"{name} is {number}; expected at least {least}")
    return number


def real(name: str, value: Any) -> float:
    # The built-in types come first, since the abstract one is slow to check.
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} is {value!r}; expected a real number")
    return float(value)


def integers(name: str, values: Any) -> Shape:
    """A sequence of integers, or one alone, as a tuple."""
    try:
        if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0:
            return tuple(map(operator.index, values))
        return (operator.index(values),)
    except TypeError:
        raise TypeError(
            f"{name} is {values!r}; expected an integer or a sequence of them"
        ) from None


def wrap_axis(axis: int, shape: Shape, *, added: int = 0, name: str = "axis") -> int:
    """A non-negative axis of `shape`, or of `shape` with `added` more axes."""
    axis, rank = integer(name, axis), len(shape) + added
    if not -rank <= axis < rank:
        expected = f"expected {-rank} to {rank - 1}" if rank else "it has no axes"
        raise AxisError(f"{name} {axis} is out of range for shape {shape}; {expected}")
    return axis % rank


def wrap_axes(axes: Axes, shape: Shape, *, added: int = 0, name: str = "axis") -> Shape:
    """Distinct non-negative axes, in the order given. None means all."""
    if axes is None:
        return tuple(range(len(shape)))
    wrapped = tuple(wrap_axis(axis, shape, added=added, name=name) for axis in integers(name, axes))
    if len(set(wrapped)) < len(wrapped):
        raise ValueError(f"{name} is {axes}; expected each axis at most once")
    return wrapped


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def context_for(device: Any) -> Context:
    """The context that a `device` argument names."""
    if device is None:
        return current_context()
    if not isinstance(device, Context):
        raise TypeError(f"device is {device!r}; expected a tensor's device, or what connect gave")
    return device


class AxisError(ValueError, IndexError):
    """An axis is out of range. Like NumPy's, it is caught as either kind."""
