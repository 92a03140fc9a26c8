"""KDNN's window arguments, in the form that the primitives take."""

from typing import Any, NamedTuple

from opwire.array_api.arguments import integers
from opwire.prims.layout import Shape
from opwire.prims.window import Padding


def per_axis(name: str, value: Any, least: Shape) -> Shape:
    """One integer for each spatial axis, none of them below its entry in `least`."""
    values = (value,) if type(value) is int else integers(name, value)
    if not getattr(value, "ndim", isinstance(value, list | tuple | range)):
        values *= len(least)
    if len(values) != len(least) or any(map(int.__lt__, values, least)):
        raise ValueError(
            f"{name} is {value}; expected one integer or {len(least)}, of at least {least}"
        )
    return values


class Geometry(NamedTuple):
    stride: Shape
    # The padding after may be negative in a deconvolution.
    padding: Padding
    # The distance between taps, which is one more than KDNN's count of the gaps.
    dilation: Shape

    @property
    def attrs(self) -> dict[str, Any]:
        # Less than a stride of extra input adds no window, so negative padding can be left out.
        padding = tuple((before, max(after, 0)) for before, after in self.padding)
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation}

    def positions(self, name: str, extents: Shape, window: Shape) -> Shape:
        """How many places the window, which the argument `name` gives, fits along each axis."""
        result = tuple(
            (extent + sum(pair) - (taps - 1) * gap - 1) // step + 1
            for extent, taps, step, pair, gap in zip(extents, window, *self, strict=True)
        )
        if min(result) < 1:
            raise ValueError(
                f"{name} gives the window {window}; expected one that, with its dilation, "
                f"fits the extents {extents} and their padding {self.padding}"
            )
        return result

    def covered(self, extents: Shape, window: Shape) -> Shape:
        """The extents of a deconvolution's result."""
        result = tuple(
            (extent - 1) * step + (taps - 1) * gap + 1 - sum(pair)
            for extent, taps, step, pair, gap in zip(extents, window, *self, strict=True)
        )
        if min(result) < 1:
            raise ValueError(
                f"padding_l and padding_r leave the extents {result}; expected at least 1 in each"
            )
        return result


def parse_geometry(
    rank: int, strides: Any, padding_l: Any, padding_r: Any, dilation: Any, transposed: bool = False
) -> Geometry:
    zeros = (0,) * rank
    stride = per_axis("strides", strides, (1,) * rank)
    before = after = per_axis("padding_l", padding_l, zeros)
    if padding_r is not None:
        least = tuple(1 - step for step in stride) if transposed else zeros
        after = per_axis("padding_r", padding_r, least)
    gaps = tuple(gap + 1 for gap in per_axis("dilation", dilation, zeros))
    return Geometry(stride, tuple(zip(before, after, strict=True)), gaps)
