"""Plans csrc/kernels/lanes/fourier.c and long_fourier.c. A few short signals are left to SciPy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.fft import FourierNorm
from opwire.prims.layout import Layout, Shape, dense
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.lanes import abreast
from opwire_kernels.cpu.lanes.butterflies import (
    FOURIER,
    as_reals,
    levels_of,
    quick_size,
    radices,
    roots,
)
from opwire_kernels.cpu.native import LANES, THREADS, Constants, ceil_div, launch, share
from opwire_kernels.cpu.nests import Nest, in_precision, lanes_of
from opwire_kernels.cpu.staging import aligned
from opwire_kernels.table import Plan, tuned

_LONG = Constants("long_fourier")
_ROW_BYTES = 2 * 4 * LANES
# So many rows fit the second-level cache, twice over.
_CACHED_ROWS = 2**18 // _ROW_BYTES
# Lanes go abreast up to this length, and a signal is long from this length on.
_MOST_ABREAST, _LEAST_LONG = 2**15, 2**11
# Beyond this, the tables would be too large to keep.
_LONGEST = 2**24


class _Pass(NamedTuple):
    """A transform along one axis. Each side is a member of `enum side`."""

    x: Layout
    out: Layout
    axis: int
    source: int
    target: int
    inverse: bool
    norm: FourierNorm

    @property
    def length(self) -> int:
        return max(self.x.shape[self.axis], self.out.shape[self.axis])

    @property
    def precision(self) -> DType:
        return dtypes.real_part(self.x.dtype)

    @property
    def scale(self) -> float:
        divides = (self.norm == "backward") == self.inverse
        return self.length**-0.5 if self.norm == "ortho" else 1 / self.length if divides else 1.0

    @property
    def wanted(self) -> int:
        """The others are their conjugates."""
        return self.length // 2 + 1 if self.source == FOURIER.REALS else self.length


# Called with the input, the output and scratch, of which it needs so many bytes.
_Planned = tuple[Callable[..., object], int]


def _plan_abreast(step: _Pass, lanes: Nest) -> _Planned:
    length, dtype = step.length, step.precision
    in_twos = step.source == FOURIER.REALS and length % 2 == 0
    points, wanted = (length // 2,) * 2 if in_twos else (length, step.wanted)
    size = points if radices(points) else quick_size(points + wanted - 1)
    levels, twiddles, places = levels_of(size, dtype)
    chirp = spectrum = np.zeros(0)
    if size != points:
        chirp = roots(np.arange(points) ** 2, 2 * points)
        gap = np.zeros(size - points - wanted + 1)
        spectrum = np.empty(size, complex)
        spectrum[places] = np.fft.fft(np.r_[chirp[:wanted], gap, chirp[:0:-1]].conj()) / size
        places = np.arange(wanted, dtype=np.int32)
    chunk, tasks = share(lanes.size, 4 * size, lanes_of(dtype))
    run = launch(
        in_precision("fourier_abreast", dtype),
        tasks,
        4 * size * lanes.size,
        levels=levels,
        places=places,
        twiddles=twiddles,
        chirp=as_reals(chirp, dtype),
        spectrum=as_reals(spectrum, dtype),
        untangling=as_reals(roots(np.arange(points + 1 if in_twos else 0), length), dtype),
        chunk=chunk,
        length=length,
        points=points,
        wanted=wanted,
        size=size,
        x_step=step.x.strides[step.axis],
        out_step=step.out.strides[step.axis],
        source=step.source,
        target=step.target,
        inverse=step.inverse,
        scale=step.scale,
        lanes=lanes.packed,
    )
    return run, THREADS * size * _ROW_BYTES


def _split_powers(fine: int, count: int) -> Array:
    """Each number under `count` is one of the first `fine` of these, plus one of the rest."""
    return np.concatenate([np.arange(fine), np.arange(0, count, fine)])


def _plan_rows(size: int, signals: int, dtype: DType, convolves: bool) -> tuple[list[Any], Array]:
    """The launches that transform each signal's `size` rows, and where the frequencies end up."""
    levels, twiddles, places = levels_of(size, dtype)
    cost, depth, blocks = signals * size * LANES, 0, 1
    while depth + 1 < len(levels) and (size // blocks > _CACHED_ROWS or blocks < 2 * THREADS):
        blocks, depth = blocks * int(levels[depth, 0]), depth + 1

    def level(number: int, count: int, scrambled: bool) -> Any:
        radix, part, _ = map(int, levels[number])
        chunk, tasks = share(part, radix * LANES)
        tasks *= count * size // (radix * part)
        fields = {"at": levels[number], "twiddles": twiddles, "chunk": chunk}
        kernel = in_precision("fourier_level", dtype)
        return launch(kernel, tasks, cost, scrambled=scrambled, **fields)

    last = launch(
        in_precision("fourier_blocks", dtype),
        blocks,
        cost,
        levels=levels[depth:],
        twiddles=twiddles,
        blocks=blocks,
        signals=signals + convolves,
        convolves=convolves,
        scale=1 / (size * lanes_of(dtype)),
    )
    down = [level(number, signals + convolves, False) for number in range(depth)]
    up = [level(number, signals, True) for number in reversed(range(depth)) if convolves]
    return [down, last, up], places


def _plan_long(step: _Pass, lanes: Nest) -> _Planned:
    length, dtype, width = step.length, step.precision, lanes_of(step.precision)
    convolves = bool(length % width) or not radices(length)
    size = quick_size(ceil_div(length + step.wanted - 1, width)) if convolves else length // width
    (down, last, up), places = _plan_rows(size, lanes.size, dtype, convolves)
    across = levels_of(width, dtype)
    twists = roots(np.outer(_split_powers(_LONG.FINE, size), np.arange(width)), size * width)
    chunk, tasks = share(size, 4 * width, width)
    shared = {
        "across": across.levels,
        "across_places": across.places,
        "places": places[:0].copy() if convolves else places,
        "twiddles": across.twiddles,
        "twists": np.stack([twists.real, twists.imag], 1).astype(dtype),
        "chunk": chunk,
        "size": size,
        "period": length,
        "chirps": convolves,
        "inverse": step.inverse,
        "scale": step.scale,
    }

    def mover(kernel: str, operand: int | None, **fields: int) -> Any:
        loops = [] if operand is None else [(n, (steps[operand],)) for n, steps in lanes.loops]
        own = abreast.walking(loops, 1)
        named = shared | fields | {"lanes": own.packed}
        return launch(in_precision(kernel, dtype), own.size * tasks, size * width, **named)

    held = step.x.shape[step.axis]
    reading = {"step": step.x.strides[step.axis], "direct": held, "mirrored": length - held}
    spread = mover("spread_signal", 0, side=step.source, **reading)
    collect = mover(
        "collect_convolution" if convolves else "collect_spectrum",
        1,
        step=step.out.strides[step.axis],
        side=FOURIER.HALF_SPECTRUM if step.source == FOURIER.REALS else step.target,
        direct=step.wanted,
        mirrored=step.out.shape[step.axis] - step.wanted,
    )
    rows_at = size * _ROW_BYTES * convolves
    chirp_at = rows_at + lanes.size * size * _ROW_BYTES
    if convolves:
        make_chirp = _chirp_maker(length, dtype)
        wrapped = {"direct": step.wanted, "mirrored": length - 1, "period": size * width}
        spread_filter = mover(
            "spread_signal", None, step=1, side=FOURIER.COMPLEX, chirps=0, inverse=1, **wrapped
        )

    def run(x: Array, out: Array, scratch: Array) -> None:
        rows, chirp = scratch[rows_at:], scratch[chirp_at:] if convolves else scratch
        if convolves:
            make_chirp(chirp)
            spread_filter(chirp, scratch, chirp)
        spread(x, rows, chirp)
        for each in (*down, last):
            each(scratch)
        for each in up:
            each(rows)
        collect(out, rows, chirp)

    return run, chirp_at + 2 * length * dtype.itemsize * convolves


def _chirp_maker(length: int, dtype: DType) -> Callable[..., object]:
    table = roots(_split_powers(_LONG.FINE_ROOTS, 2 * length), 2 * length)
    chunk, tasks = share(length, 4, 8)
    kernel = in_precision("make_chirp", dtype)
    return launch(kernel, tasks, 4 * length, roots=table, length=length, chunk=chunk)


def _plan_pass(step: _Pass) -> _Planned | None:
    lanes = abreast.lanes_along(step.x, step.axis, step.out.strides)
    if lanes is None or step.length > _LONGEST:
        return None
    width = lanes_of(step.precision)
    if step.length < _LEAST_LONG:
        return _plan_abreast(step, lanes) if 4 * lanes.size > width else None
    # With fewer, much of a vector or of a thread would idle.
    if step.length <= _MOST_ABREAST and lanes.size >= 1.5 * width * THREADS:
        return _plan_abreast(step, lanes)
    return _plan_long(step, lanes)


def _plan(steps: Sequence[_Pass], between: int = 0) -> Plan | None:
    """All but the last pass write to the output, or to `between` bytes of scratch."""
    planned = [plan for step in steps if (plan := _plan_pass(step))]
    if len(planned) < len(steps):
        return None

    def run(x: Array, *, out: Array, scratch: Array) -> None:
        for number, (each, _) in enumerate(planned, 1):
            target = scratch if between and number < len(planned) else out
            each(x, target, scratch[aligned(between) :])
            x = target

    return Plan(run, aligned(between) + max(scratch for _, scratch in planned))


def _complex_passes(
    x: Layout, out: Layout, axes: Shape, inverse: bool, norm: FourierNorm
) -> list[_Pass]:
    return [
        _Pass(out if number else x, out, axis, FOURIER.COMPLEX, FOURIER.COMPLEX, inverse, norm)
        for number, axis in enumerate(axes)
    ]


@tuned(prims.fft)
def _fft(x: Layout, *, out: Layout, axes: Shape, inverse: bool, norm: FourierNorm) -> Plan | None:
    first, *rest = _complex_passes(x, out, axes[::-1], inverse, norm)
    return _plan(
        [first if x.dtype in dtypes.COMPLEX else first._replace(source=FOURIER.REALS), *rest]
    )


@tuned(prims.rfft)
def _rfft(x: Layout, *, out: Layout, axes: Shape, norm: FourierNorm) -> Plan | None:
    first = _Pass(x, out, axes[-1], FOURIER.REALS, FOURIER.HALF_SPECTRUM, False, norm)
    return _plan([first, *_complex_passes(out, out, axes[:-1], False, norm)])


@tuned(prims.irfft)
def _irfft(x: Layout, *, out: Layout, axes: Shape, length: int, norm: FourierNorm) -> Plan | None:
    spectra = dense(x.dtype, x.shape) if len(axes) > 1 else x
    last = _Pass(spectra, out, axes[-1], FOURIER.HALF_SPECTRUM, FOURIER.REALS, True, norm)
    steps = [*_complex_passes(x, spectra, axes[:-1], True, norm), last]
    return _plan(steps, spectra.nbytes if len(axes) > 1 else 0)
