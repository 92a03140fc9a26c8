"""Takes a call's arguments apart into tensors, and a key for everything else."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from opwire.array_api import tracing
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.runtime.current import current_context
from opwire.transforms.trees import map_leaves

_ARRAYS = (Tensor, np.ndarray)


class Arguments:
    """Two calls with equal keys differ only in where their tensors lie and what those hold."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tree = (args, kwargs)
        self.tensors: list[Any] = []
        self.are_traced = False
        self._parts: list[Any] = []
        self._has_host_arrays = False
        self._describe(args)
        if kwargs:
            self._describe(kwargs)
        if self._has_host_arrays:
            self.tensors = [tensor(x, *self.tensors) for x in self.tensors]
        # New tensors go to the current context, and the overflow flag needs a program of its own.
        context = self.tensors[0].device if self.tensors else current_context()
        self.key: Hashable = (context, context.overflow_flag is None, *self._parts)

    def _describe(self, node: Any) -> None:
        parts = self._parts
        parts += (type(node), len(node))
        if isinstance(node, dict):
            parts += [(type(name), name) for name in node]
            node = node.values()
        for x in node:
            if isinstance(x, Tensor):
                buffer = x.buffer
                if buffer.traced is not None and tracing.innermost([x]):
                    self.are_traced = True
                self.tensors.append(x)
                parts += (x.layout, buffer.context, buffer.writable, buffer.storage_format)
            elif isinstance(x, tuple | list | dict):
                self._describe(x)
            elif isinstance(x, np.ndarray):
                self.tensors.append(x)
                self._has_host_arrays = True
                parts += (np.ndarray, x.dtype.str, x.dtype.type, x.shape)
            else:
                parts.append(_static(x))

    def rebuilt(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        supply = iter(tensors)
        args, kwargs = map_leaves(
            lambda x: next(supply) if isinstance(x, _ARRAYS) else x, self._tree
        )
        return args, kwargs

    def sharing(
        self, handles: Collection[int], is_captured: Callable[[int], bool]
    ) -> dict[int, tuple[bool, int, int]]:
        """How each tensor on one of these buffers lies, by its position.

        That is (True, the handle, its first byte) if the buffer is captured too, and otherwise
        (False, the position of the first tensor on it, the bytes from that one's start).
        """
        found, firsts = {}, {}
        for position, x in enumerate(self.tensors):
            handle, start = x.buffer.handle, x.offset * x.itemsize
            if handle in handles:
                leader, origin = firsts.setdefault(handle, (position, start))
                found[position] = (
                    (True, handle, start)
                    if is_captured(handle)
                    else (False, leader, start - origin)
                )
        return found


def _static(value: Any) -> Hashable:
    # 1, 1.0 and True are equal, as 0.0 and -0.0 are, and NaN is not equal to itself.
    if isinstance(value, float | complex | np.inexact):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"opwire.compile: an argument holds a {type(value).__name__}, which cannot be hashed; "
            "expected tensors and hashable values, in tuples, lists and dicts"
        ) from None
    return type(value), value
