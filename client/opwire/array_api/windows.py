"""Where a view's elements are in the tracer that stands for its buffer."""

from opwire.array_api.tensor import Tensor
from opwire.prims.core import Attrs
from opwire.prims.layout import Layout, Shape, Spec, dense, memory_order, merge_axes


def windows_to(x: Tensor, whole: Spec) -> list[Attrs]:
    """The attributes of each `view` that leads from a tracer of spec `whole` to `x`."""
    buffer, window = x.buffer.layout, _window(x.shape, x.strides, x.offset)
    order = None if buffer.contiguous or whole != buffer.spec else memory_order(buffer)
    if order is None:
        return [] if x.layout.contiguous and x.shape == whole.shape else [window]
    in_tracer = dense(*whole).permuted(order)
    direct = _moved(x, buffer.permuted(order), in_tracer)
    return [direct] if direct else [_window(in_tracer.shape, in_tracer.strides, 0), window]


def _window(shape: Shape, strides: Shape, offset: int) -> Attrs:
    return {"shape": shape, "strides": strides, "offset": offset}


def _moved(x: Tensor, before: Layout, after: Layout) -> Attrs | None:
    """The window that `x` becomes if its buffer is laid out anew, or None if it becomes none."""
    strides, offset = [0] * x.ndim, 0
    for extent, (old, new) in merge_axes(before.shape, before.strides, after.strides):
        first = last = x.offset // old % extent
        offset += first * new
        for axis, (count, stride) in enumerate(zip(x.shape, x.strides, strict=True)):
            if count > 1 and old <= abs(stride) < old * extent:
                step, astray = divmod(stride, old)
                first, last = first + min(step, 0) * (count - 1), last + max(step, 0) * (count - 1)
                if astray or first < 0 or last >= extent:
                    return None
                strides[axis] = step * new
    return _window(x.shape, tuple(strides), offset)
