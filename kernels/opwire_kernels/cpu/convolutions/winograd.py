"""Plans csrc/kernels/winograd*.c, for the 3×3 convolutions that are large enough to gain."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array, array_over, store
from opwire_kernels.cpu.convolutions.sliding import Phase
from opwire_kernels.cpu.fused.fused_ops import NO_OPS
from opwire_kernels.cpu.native import LANES, THREADS, Constants, FusedOps, ceil_div, launch
from opwire_kernels.cpu.nests import ELEMENT_TYPES
from opwire_kernels.cpu.products.contraction import ALIASING_FLOATS, PANEL, TILE_ROWS, Operands
from opwire_kernels.table import Packing, Plan

_C = Constants("winograd")
# The floats in a cache line.
_LINE = 16

# Smaller convolutions stay direct, and so exact on small whole numbers.
LEAST_CHANNELS, LEAST_PRODUCTS = 32, 2**24
# Times, in that of one vector's multiply-add: to transform a vector of one point, and to
# stream a vector of weights from memory. This share of the streaming is not hidden by arithmetic.
_TRANSFORM_TIME, _STREAM_TIME, _EXPOSED = 10, 16, 0.25
# The share of the direct method's time above which the rounding errors are not worth it.
_WORTHWHILE = 0.85
# A block's points should stay in the second-level cache, with enough tiles to share its weights.
_BLOCK_FLOATS, _LEAST_TILES = 128 * 1024, 30
# Channels are summed from zero in runs, for accuracy: at least two, and at most this long, by side.
_RUN = {2: 128, 4: 64}
# Of the weights' gradient: the tiles in a block, and the fewest blocks in a part.
_GRADIENT_TILES, _PART_BLOCKS = 32, 4
# Errors stay within the bound of docs/nn.md up to this ratio of a tile's energy to a window's.
_CONTRAST = 10.0**2


def _tiles(y: Layout, side: int) -> int:
    return y.shape[0] * ceil_div(y.shape[2], side) * ceil_div(y.shape[3], side)


def _choose_side(x: Layout, y: Layout, phase: Phase, *, gradient: bool) -> int | None:
    """The side of the tiles that take least time, or None for the direct method."""
    shapes = {
        (len(axis.taps), axis.step, axis.gap, axis.outputs.step, axis.taps.step) for axis in phase
    }
    if len(phase) != 2 or shapes not in ({(3, 1, 1, 1, 1)}, {(3, 1, -1, 1, 1)}):
        return None
    channels, filters = x.shape[1], y.shape[1]
    if min(channels, filters) < LEAST_CHANNELS or 9 * y.size * channels < LEAST_PRODUCTS:
        return None

    def time(points: int, tiles: int, transformed: float) -> float:
        """For each pair of a channel and a filter."""
        weights = (2 if gradient else _EXPOSED) * _STREAM_TIME
        return points * (max(tiles, _STREAM_TIME) + weights + tiles * transformed * _TRANSFORM_TIME)

    shared = 2 / PANEL if gradient else 1 / channels + 1 / filters
    times = {side: time((side + 2) ** 2, _tiles(y, side), shared) for side in _RUN}
    best = min(times, key=times.__getitem__)
    # bfloat16 pairs make the direct method twice as fast.
    direct = time(9, y.size // filters, 0) / (2 if x.dtype is dtypes.bfloat16 else 1)
    return best if times[best] < _WORTHWHILE * direct else None


def _image(x: Layout, top: int = 0, left: int = 0) -> Array:
    return np.array([ELEMENT_TYPES[x.dtype], *x.shape[2:], *x.strides, top, left], np.int64)


def _fields(
    x: Layout, y: Layout, phase: Phase, side: int, tile_block: int, channels: int
) -> dict[str, Any]:
    """What both kernels need, for blocks of so many tiles and channels."""
    tile_pitch = ceil_div(channels, _LINE) * _LINE + _LINE * (channels % ALIASING_FLOATS == 0)
    # An odd number of cache lines spreads the points over the cache's sets.
    input_pitch, sum_pitch = (tile_block * pitch | _LINE for pitch in (tile_pitch, PANEL))
    return {
        "inputs": _image(x, *(-axis.reach[0] for axis in phase)),
        "outputs": _image(y),
        "places": np.arange(tile_block, dtype=np.int64)[:, None] * (tile_pitch, PANEL),
        "side": side,
        "channels": x.shape[1],
        "filters": y.shape[1],
        "tiles": _tiles(y, side),
        "has_bias": False,
        "run": min(_RUN[side], ceil_div(channels, 2)),
        "tile_pitch": tile_pitch,
        "input_pitch": input_pitch,
        "sum_pitch": sum_pitch,
        "tile_block": tile_block,
        "panel_block": 1,
        "channel_block": channels,
        "part": 0,
        "contrast": _CONTRAST,
        "thread_scratch": (side + 2) ** 2 * (input_pitch + sum_pitch),
        "epilogue": NO_OPS,
    }


def _whole_lines(nbytes: int) -> int:
    return ceil_div(nbytes, 4 * _LINE) * 4 * _LINE


def _lay_out_scratch(fields: dict[str, Any], marks: int, tasks: int) -> int:
    """The bytes of the flag, the marks and each thread's own part."""
    shared, own = 4 * _C.FLAG_FLOATS + _whole_lines(marks), int(fields["thread_scratch"])
    fields["shared_scratch"] = shared // 4
    return shared + 4 * own * (THREADS if tasks > 1 else 1)


def _transformed_bytes(weight: Layout, side: int) -> int:
    _, filters, channels, *_ = weight.shape
    return _whole_lines(4 * ceil_div(filters, PANEL) * channels * ((side + 2) ** 2 * PANEL + 1))


def _weight_transform(weight: Layout, side: int, *, flipped: bool) -> Callable[..., None]:
    _, filters, channels, *_ = weight.shape
    places = np.indices((_C.WEIGHT_CHANNELS, 3, 3), np.int64).reshape(3, -1).T @ weight.strides[2:]
    return launch(
        "winograd_weights",
        ceil_div(filters, PANEL) * ceil_div(channels, _C.WEIGHT_CHANNELS),
        weight.size,
        term_at=places,
        type=ELEMENT_TYPES[weight.dtype],
        side=side,
        flipped=flipped,
        channels=channels,
        filters=filters,
        channel_step=weight.strides[2],
        filter_step=weight.strides[1],
    )


def plan_winograd(
    x: Layout, weight: Layout, out: Layout, phase: Phase, *, has_bias: bool, epilogue: FusedOps
) -> Plan | None:
    """`weight` is `by_group`, and the bias is contiguous float32."""
    side = _choose_side(x, out, phase, gradient=False)
    if side is None or weight.shape[0] > 1 or 1 not in out.strides[1::2]:
        return None
    channels, panels, points = x.shape[1], ceil_div(out.shape[1], PANEL), (side + 2) ** 2
    tiles, room = _tiles(out, side), _BLOCK_FLOATS // (points * (channels + PANEL))
    blocks = ceil_div(tiles, min(max(room, _LEAST_TILES), _C.MOST_TILES))
    # Each cut of the filters transforms the inputs again, so there are only as many as the threads.
    panel_block = ceil_div(panels, ceil_div(THREADS, blocks))
    cuts = ceil_div(panels, panel_block)
    even = ceil_div(ceil_div(blocks * cuts, THREADS) * THREADS, cuts)
    tile_block = max(ceil_div(tiles, even), min(tiles, 2 * TILE_ROWS))
    fields = _fields(x, out, phase, side, tile_block, channels)
    fields.update(panel_block=panel_block, has_bias=has_bias, epilogue=epilogue)
    tasks = cuts * ceil_div(tiles, tile_block)
    held = _lay_out_scratch(fields, tiles, tasks)
    convolve, redo = (
        launch(kernel, tasks, out.size * channels, **fields)
        for kernel in ("winograd", "winograd_redo")
    )
    flipped = phase[0].gap < 0
    to_points, to_taps = (_weight_transform(weight, each, flipped=flipped) for each in (side, 1))
    nbytes = _transformed_bytes(weight, side)

    def run(
        x: Array, weight: Array, *bias: Array, out: Array, scratch: Array, operands: Operands = ()
    ) -> None:
        transformed, scratch[0] = scratch[held:], 0
        to_points(weight, transformed)
        convolve(x, transformed, bias or x, out, scratch, operands)
        if scratch[0]:
            to_taps(weight, transformed)
            redo(x, transformed, bias or x, out, scratch, operands)

    def pack(weight: Array, *, out: Array) -> None:
        to_points(weight, out)
        to_taps(weight, out[nbytes:])

    def run_packed(
        x: Array, packed: Array, *bias: Array, out: Array, scratch: Array, operands: Operands = ()
    ) -> None:
        convolve(x, packed, bias or x, out, scratch, operands)
        # With no tile marked it does nothing, and not asking first lets this be recorded.
        redo(x, packed[nbytes:], bias or x, out, scratch, operands)

    form = ("winograd", side, flipped, weight.shape, weight.strides)
    packing = Packing(1, form, nbytes + _transformed_bytes(weight, 1), pack, run_packed)
    return Plan(run, held + nbytes, packing=packing)


def plan_winograd_gradient(
    x: Layout, y: Layout, out: Layout, phase: Phase, direct: Plan
) -> Plan | None:
    """`direct` runs instead if a result is not finite."""
    side = _choose_side(x, y, phase, gradient=True)
    if side is None or out.shape[1] != x.shape[1]:
        return None
    channel_block = ceil_div(x.shape[1], ceil_div(x.shape[1], _C.GRADIENT_CHANNELS) * LANES) * LANES
    blocks = ceil_div(x.shape[1], channel_block)
    cuts, tiles = blocks * ceil_div(y.shape[1], PANEL), _tiles(y, side)
    most = (
        tiles // (_PART_BLOCKS * _GRADIENT_TILES) // THREADS * THREADS or tiles // _GRADIENT_TILES
    )
    part = ceil_div(tiles, max(1, min(ceil_div(4 * THREADS, cuts), most)))
    tile_block = ceil_div(part, ceil_div(part, _GRADIENT_TILES))
    fields = _fields(x, y, phase, side, tile_block, channel_block)
    fields["part"] = part
    fields["thread_scratch"] += ((side + 2) ** 2 + 9) * (channel_block * PANEL + _LINE)
    partials = dense(dtypes.float32, (ceil_div(tiles, part), *out.shape))
    tasks = cuts * partials.shape[0]
    held = _lay_out_scratch(fields, 0, tasks)
    multiply = launch("winograd_weight_gradient", tasks, y.size * x.shape[1], **fields)
    in_place = tasks == cuts and out.contiguous and out.dtype is dtypes.float32

    def run(x: Array, y: Array, *, out: Array, scratch: Array) -> None:
        parts = out if in_place else array_over(scratch[held:], partials)
        scratch[0] = 0
        multiply(x, y, x, parts, scratch)
        if scratch[0]:
            direct.run(x, y, out=out, scratch=scratch)
        elif not in_place:
            store(out, parts.sum(0))

    if in_place:
        return direct._replace(run=run, scratch=max(direct.scratch, held))
    return Plan(run, max(direct.scratch, held + partials.nbytes), 4 * out.size)
