"""Plans csrc/kernels/winograd.c, for the 3×3 convolutions that are large enough to gain by it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array, array_over, store
from opwire_kernels.cpu.contraction import ALIASING_FLOATS, PANEL, TILE_ROWS, Operands
from opwire_kernels.cpu.formulas import NO_FORMULA
from opwire_kernels.cpu.native import LANES, THREADS, Formula, ceil_div, launch
from opwire_kernels.cpu.nests import ELEMENT_TYPES
from opwire_kernels.cpu.sliding import Phase
from opwire_kernels.table import Plan

# As in the C.
_WEIGHT_CHANNELS, _FLAG_BYTES, _LINE, _MOST_TILES, _SPOILT = 16, 64, 16, 96, 1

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
# Of the weights' gradient: the channels and tiles in a block, and the fewest blocks in a part.
_GRADIENT_CHANNELS, _GRADIENT_TILES, _PART_BLOCKS = 64, 32, 4
# Errors stay under 1e-4 of a result's usual size up to these ratios of energies (sums of squares):
# of a tile to one of its windows, and of the points of a filter's gradient to one of its taps.
_CONTRAST, _GRADIENT_CONTRAST = 20.0**2, 256.0**2
# If no energy reaches this, the lesser ones may have underflowed, and would pass for zeros.
_LEAST_ENERGY = 1e-20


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
        "epilogue": NO_FORMULA,
    }


def _whole_lines(nbytes: int) -> int:
    return ceil_div(nbytes, 4 * _LINE) * 4 * _LINE


def _lay_out_scratch(fields: dict[str, Any], energies: Layout, tasks: int) -> int:
    """The bytes of the flags, the energies and each thread's own part."""
    shared, own = _FLAG_BYTES + _whole_lines(energies.nbytes), int(fields["thread_scratch"])
    fields["shared_scratch"] = shared // 4
    return shared + 4 * own * (THREADS if tasks > 1 else 1)


def _usual(energies: Array) -> Array:
    """Along the last axis, the median of those that are not zero."""
    middle = energies.shape[-1] - 1 - (energies > 0).sum(-1, keepdims=True) // 2
    return np.take_along_axis(np.sort(energies), middle, -1)


def _tiles_are_alike(energies: Array) -> bool:
    """A window of zeros has no size to judge its error by, so its sample's usual tile stands in."""
    if energies.max() / _CONTRAST <= energies.min():
        return True
    return bool((energies / _CONTRAST <= _usual(energies)).all())


def _little_cancels(energies: Array) -> bool:
    """A filter with next to nothing in one of its taps is judged by the usual filter."""
    taps, points = energies[:, :9].min(1).ravel(), energies[:, 9].ravel() / _GRADIENT_CONTRAST
    if not _LEAST_ENERGY / _GRADIENT_CONTRAST < points.max() < np.inf:
        return False
    return bool((points <= taps).all() or (points <= np.maximum(taps, _usual(taps))).all())


def _weight_transform(weight: Layout, side: int, *, flipped: bool) -> Callable[..., None]:
    _, filters, channels, *_ = weight.shape
    places = np.indices((_WEIGHT_CHANNELS, 3, 3), np.int64).reshape(3, -1).T @ weight.strides[2:]
    return launch(
        "winograd_weights",
        ceil_div(filters, PANEL) * ceil_div(channels, _WEIGHT_CHANNELS),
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
    x: Layout,
    weight: Layout,
    out: Layout,
    phase: Phase,
    direct: Plan,
    *,
    has_bias: bool,
    epilogue: Formula,
) -> Plan | None:
    """`weight` is `by_group`, and the bias is contiguous float32.

    `direct` runs instead if a value is not finite, or so large that it costs others their digits.
    """
    side = _choose_side(x, out, phase, gradient=False)
    if side is None or weight.shape[0] > 1 or 1 not in out.strides[1::2] or not direct.packing:
        return None
    channels, panels, points = x.shape[1], ceil_div(out.shape[1], PANEL), (side + 2) ** 2
    tiles, room = _tiles(out, side), _BLOCK_FLOATS // (points * (channels + PANEL))
    blocks = ceil_div(tiles, min(max(room, _LEAST_TILES), _MOST_TILES))
    # Each cut of the filters transforms the inputs again, so there are only as many as the threads.
    panel_block = ceil_div(panels, ceil_div(THREADS, blocks))
    cuts = ceil_div(panels, panel_block)
    even = ceil_div(ceil_div(blocks * cuts, THREADS) * THREADS, cuts)
    tile_block = max(ceil_div(tiles, even), min(tiles, 2 * TILE_ROWS))
    fields = _fields(x, out, phase, side, tile_block, channels)
    fields.update(panel_block=panel_block, has_bias=has_bias, epilogue=epilogue)
    tasks = cuts * ceil_div(tiles, tile_block)
    energies = dense(dtypes.float32, (out.shape[0], tiles // out.shape[0]))
    held = _lay_out_scratch(fields, energies, tasks)
    convolve = launch("winograd", tasks, out.size * channels, **fields)
    transform = _weight_transform(weight, side, flipped=phase[0].gap < 0)
    nbytes, spare = _whole_lines(4 * panels * channels * (points * PANEL + 1)), direct.packing

    def succeeds(*arrays: Any, scratch: Array, operands: Operands = ()) -> bool:
        flags = scratch[:4].view(np.int32)
        flags[0] = 0
        convolve(*arrays, scratch, operands)
        measured = array_over(scratch[_FLAG_BYTES:], energies)
        if flags[0] & _SPOILT or measured.max() < _LEAST_ENERGY:
            return False
        return not flags[0] or _tiles_are_alike(measured)

    def run(x: Array, weight: Array, *bias: Array, out: Array, **rest: Any) -> None:
        transformed = rest["scratch"][held:]
        transform(weight, transformed)
        if not succeeds(x, transformed, bias or x, out, **rest):
            direct.run(x, weight, *bias, out=out, **rest)

    def pack(weight: Array, *, out: Array) -> None:
        transform(weight, out)
        spare.pack(weight, out=out[nbytes:])

    def run_packed(x: Array, packed: Array, *bias: Array, out: Array, **rest: Any) -> None:
        if not succeeds(x, packed, bias or x, out, **rest):
            spare.run(x, packed[nbytes:], *bias, out=out, **rest)

    form = ("winograd", side, phase[0].gap, spare.form)
    packing = spare._replace(form=form, nbytes=nbytes + spare.nbytes, pack=pack, run=run_packed)
    return direct._replace(run=run, scratch=max(direct.scratch, held + nbytes), packing=packing)


def plan_winograd_gradient(
    x: Layout, y: Layout, out: Layout, phase: Phase, direct: Plan
) -> Plan | None:
    """`direct` runs instead if a result is not finite, or is what is left of far larger terms."""
    side = _choose_side(x, y, phase, gradient=True)
    if side is None or out.shape[1] != x.shape[1]:
        return None
    channel_block = ceil_div(x.shape[1], ceil_div(x.shape[1], _GRADIENT_CHANNELS) * LANES) * LANES
    blocks = ceil_div(x.shape[1], channel_block)
    cuts, tiles = blocks * ceil_div(y.shape[1], PANEL), _tiles(y, side)
    most = (
        tiles // (_PART_BLOCKS * _GRADIENT_TILES) // THREADS * THREADS or tiles // _GRADIENT_TILES
    )
    part = ceil_div(tiles, max(1, min(ceil_div(4 * THREADS, cuts), most)))
    tile_block = ceil_div(part, ceil_div(part, _GRADIENT_TILES))
    fields = _fields(x, y, phase, side, tile_block, channel_block)
    fields["part"] = part
    fields["thread_scratch"] += (side + 2) ** 2 * (channel_block * PANEL + _LINE)
    partials = dense(dtypes.float32, (ceil_div(tiles, part), *out.shape))
    tasks = cuts * partials.shape[0]
    energies = dense(dtypes.float32, (partials.shape[0], blocks, 10, y.shape[1]))
    held = _lay_out_scratch(fields, energies, tasks)
    multiply = launch("winograd_weight_gradient", tasks, y.size * x.shape[1], **fields)
    in_place = tasks == cuts and out.contiguous and out.dtype is dtypes.float32

    def run(x: Array, y: Array, *, out: Array, scratch: Array) -> None:
        parts = out if in_place else array_over(scratch[held:], partials)
        multiply(x, y, x, parts, scratch)
        if not _little_cancels(array_over(scratch[_FLAG_BYTES:], energies).sum(0)):
            direct.run(x, y, out=out, scratch=scratch)
        elif not in_place:
            store(out, parts.sum(0))

    if in_place:
        return direct._replace(run=run, scratch=max(direct.scratch, held))
    return Plan(run, max(direct.scratch, held + partials.nbytes), 4 * out.size)
