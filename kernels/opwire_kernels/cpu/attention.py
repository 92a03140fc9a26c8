"""Plans csrc/kernels/attention.c."""

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import LANES, THREADS, ceil_div, launch
from opwire_kernels.table import Plan, tuned

# As in the C.
_FORMATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.bool_)
_ROWS, _KEYS = 64, 96
_MOST_KEYS = 2**31 - 1


def _steps(x: Layout, rank: int) -> Shape:
    """The strides of `x` as it is broadcast to `rank` axes, padded to four."""
    own = (0 if extent == 1 else step for extent, step in zip(x.shape, x.strides, strict=True))
    return (*[0] * (rank - len(x.shape)), *own, *[0] * (4 - rank))


@tuned(prims.attention)
def _attention(*inputs: Layout, out: tuple[Layout, ...], scale: float) -> Plan | None:
    query, key, value, first, end, *masks = inputs
    (batch, heads, queries, depth), (_, groups, keys, width) = query.shape, value.shape
    if query.dtype not in _FORMATS or keys > _MOST_KEYS or not all(x.contiguous for x in out):
        return None
    mask = masks[0] if masks else first
    strides = [_steps(x, 4) for x in (query, key, value, mask)] + [_steps(first, 2), _steps(end, 2)]
    blocks = ceil_div(heads // groups * queries, _ROWS)
    depth_pitch, width_pitch = (ceil_div(n, LANES) * LANES for n in (depth, width))
    thread_scratch = _ROWS * (depth_pitch + width_pitch + _KEYS)
    thread_scratch += _KEYS * max(depth_pitch, width_pitch)
    attend = launch(
        "attention",
        batch * groups * blocks,
        out[1].size * keys * (depth + width) // 16 + key.size + value.size,
        strides=np.array(strides, np.int64),
        format=_FORMATS.index(query.dtype),
        mask_format=_FORMATS.index(mask.dtype) if masks else -1,
        groups=groups,
        sharing=heads // groups,
        queries=queries,
        keys=keys,
        depth=depth,
        width=width,
        blocks=blocks,
        thread_scratch=thread_scratch,
        scale=scale,
    )

    def run(*arrays: Array, out: tuple[Array, ...], scratch: Array) -> None:
        # Without a mask, the last limit fills its place and is not read as one.
        attend(*arrays[:5], arrays[-1], *out, scratch)

    return Plan(run, 4 * thread_scratch * THREADS)
