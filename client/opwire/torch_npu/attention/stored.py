"""Keys and values as inference stores them: perhaps in blocks, and perhaps quantised."""

import math
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire.array_api.arguments import at_least
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.dtypes import DType
from opwire.torch_npu.attention.layouts import by_heads
from opwire.torch_npu.attention.pages import (
    STORED,
)
from opwire.torch_npu.operands import among, of_kind, shaped, spread_over
from opwire.torch_npu.quantization.formats import converted, unpack_int4

PER_CHANNEL, _PER_TOKEN, _PER_HEAD, _PER_HEAD_AND_TOKEN = range(4)


class Stored(NamedTuple):
    """Keys or values, and what turns them back into floats if they are quantised."""

    name: str
    x: Tensor
    scale: Tensor | None = None
    offset: Tensor | None = None
    mode: int = PER_CHANNEL

    def paged(self, heads: int, block_size: int) -> Tensor:
        """As (blocks, block size, N, ...)."""
        x = of_kind(self.name, self.x, STORED)
        require_rank(self.name, x.layout.spec, 3, 5)
        size: int | str = at_least(0, "block_size", block_size) or "block_size"
        if x.ndim == 3:
            return by_heads(
                self.name,
                shaped(self.name, x, "blocks", size, "H", kinds=STORED),
                "BSH",
                heads,
                STORED,
            ).transpose(0, 2, 1, 3)
        if x.ndim == 4:
            return shaped(self.name, x, "blocks", heads, size, "D", kinds=STORED).transpose(
                0, 2, 1, 3
            )
        return shaped(
            self.name, x, "blocks", heads, "pieces", size, "piece", kinds=STORED
        ).transpose(0, 3, 1, 2, 4)

    def restored(self, x: Tensor, dtype: DType) -> Tensor:
        """(B, N, S, D) floats: (x + offset) · scale."""
        if self.scale is None:
            return of_kind(self.name, x, frozenset({dtype}))
        y = converted(unpack_int4(x) if x.dtype is dtypes.int32 else x)
        if self.offset is not None:
            y = y + self._spread("offset", self.offset, y)
        return cast(y * self._spread("scale", self.scale, y), dtype)

    def _spread(self, kind: str, value: Tensor, y: Tensor) -> Tensor:
        name, (samples, heads, keys, _) = f"the {kind} of {self.name}", y.shape
        factor = cast(of_kind(name, value, beside=y), y.dtype)
        mode = among(f"the mode of {self.name}", self.mode, *range(4))
        leading = {
            PER_CHANNEL: (heads, 1),
            _PER_TOKEN: (samples, 1),
            _PER_HEAD: (heads, 1),
            _PER_HEAD_AND_TOKEN: (samples, heads),
        }[mode]
        if factor.size == 1:
            return factor.reshape(())
        if factor.size % math.prod(leading):
            raise ValueError(
                f"{name} has shape {factor.shape}; expected one for mode {mode} and {y.shape}"
            )
        factor = factor.reshape(*leading, -1)
        return spread_over(y, name, factor[:, :, :keys, None] if mode % 2 else factor)


def jointly(
    key: Tensor, value: Tensor, scale: Tensor | None, offset: Tensor | None, mode: int
) -> list[Stored]:
    """Keys and values whose scales, and whose offsets, are the two halves of one tensor."""
    halves: list[Any] = []
    for name, given in (("antiquant_scale", scale), ("antiquant_offset", offset)):
        x = None if given is None else of_kind(name, given)
        if x is not None and x.shape[:1] != (2,):
            raise ValueError(f"{name} has shape {x.shape}; expected (2, ...), for keys and values")
        halves.append((None, None) if x is None else xp.unstack(x))
    scales, offsets = halves
    return [
        Stored("key", key, scales[0], offsets[0], mode),
        Stored("value", value, scales[1], offsets[1], mode),
    ]
