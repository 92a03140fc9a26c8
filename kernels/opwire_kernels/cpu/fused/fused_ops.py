"""Compiles a fusion's ops into the table that csrc/fused_ops.c runs."""

import struct
from collections import Counter
from typing import NamedTuple

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, axes_by_stride, merge_axes
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.fused.ops import CONVERSIONS, cost_of
from opwire_kernels.cpu.native import NEST_RANK, OPS, Constants, FusedOps, ufunc_loop
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, SHORT, in_precision, zero_padded
from opwire_kernels.cpu.patterns import folded
from opwire_kernels.fusion import Fusion

_C = Constants("fused_ops")
_BLOCK_BYTES, _GAP = 4096, 16
# A result this large would be gone from the cache before it was read, so it is written past it.
_STREAMING_BYTES = 32 * 2**20
# Its blocks are short, so that loads and stores overlap the arithmetic.
_STREAMING_BLOCK_BYTES, _PREFETCH_BYTES = 2048, 4096
# The rows of blocks that gain by being tall.
_NARROW = 64

# Only `saturate` gives these integers.
_ROUNDINGS = {x: f"as_{x.name}" for x in (*dtypes.HALF, dtypes.int8, dtypes.uint8, dtypes.int32)}
# An 8-bit float is loaded, held and stored as its byte.
_STORED_TYPES = ALL_ELEMENT_TYPES | dict.fromkeys(dtypes.FLOAT8, ALL_ELEMENT_TYPES[dtypes.uint8])
# These give an operand's value, or zero, so there is nothing to round.
_EXACT = frozenset({prims.relu, prims.maximum, prims.minimum, *CONVERSIONS})
_LOAD = "load"
_BORROWED_LOOPS = {"pow_float64": ufunc_loop(np.pow, np.pow.types.index("dd->d"))}

NO_OPS = FusedOps(np.zeros(8 + NEST_RANK, np.int64), 0, 0)


class _Step(NamedTuple):
    function: str
    # Earlier steps, or for a load the operand.
    sources: tuple[int, ...]
    parameter: float = 0.0


def _precision(fusion: Fusion) -> DType | None:
    """The dtype that the ops work in. None if they differ, since each must round as if alone."""
    values = [x.dtype for x in fusion.inputs] + [op.dtype for op in fusion.ops]
    rounding = [op for op in fusion.ops if op.dtype is not dtypes.int64]
    wide = {dtypes.float64 in (op.dtype, values[op.operands[-1]]) for op in rounding}
    return None if len(wide) > 1 else dtypes.float64 if True in wide else dtypes.float32


def compile_ops(fusion: Fusion) -> FusedOps | None:
    """Its arrays are the inputs but for a producer's result, then the output if it has none."""
    if (real := _precision(fusion)) is None:
        return None
    result, has_producer = fusion.result, fusion.producer is not None
    operands = fusion.inputs[1:] if has_producer else (*fusion.inputs, result)
    order = axes_by_stride(result)
    lists = (result.shape, *(x.broadcast(result.shape).strides for x in operands))
    loops = merge_axes(*([values[axis] for axis in order] for values in lists))[::-1]
    loops = loops or [(1, (0,) * len(operands))]
    patterns: dict[int, Array] = {}
    if not has_producer and not _shares_deviations(fusion, loops):
        loops, patterns = folded(loops, operands)
    along = tuple(1 if number in patterns else step for number, step in enumerate(loops[0][1]))
    steps = _paired(_steps(fusion))
    registers = _registers(steps)
    count = max(registers) + 1
    if len(loops) > NEST_RANK or len(operands) > _C.FUSED_ARRAYS or count > _C.MOST_REGISTERS:
        return None

    # A reduction's fused kernel stores nothing, and its result may have any type.
    types = [_STORED_TYPES.get(x.dtype, 0) for x in operands]
    if name := _converting_op(fusion, steps, along):
        steps[-1] = steps[-1]._replace(function=name)
        types = [_C.AS_STORED if step else own for own, step in zip(types, along, strict=True)]
    streams = result.nbytes >= _STREAMING_BYTES and not has_producer
    narrow = not has_producer and (_is_transposed(loops) or _shares_deviations(fusion, loops))
    longest = _STREAMING_BLOCK_BYTES if streams and not narrow else _BLOCK_BYTES
    room = _C.REGISTER_BYTES // real.itemsize // count - _GAP
    block = min(longest // real.itemsize, room // _NARROW * _NARROW)
    words = [len(loops), result.size, *zero_padded([extent for extent, _ in loops], NEST_RANK)]
    prefetch = _PREFETCH_BYTES // real.itemsize * streams
    words += [block, _NARROW if narrow else block, prefetch, streams, len(operands), len(steps)]
    starts = []
    for number, element_type in enumerate(types):
        starts.append(len(words))
        strides = [loop[number] for _, loop in loops]
        words += [element_type, 0, *zero_padded(strides, NEST_RANK)]
    for (function, sources, parameter), register in zip(steps, registers, strict=True):
        places = sources if function == _LOAD else [registers[source] for source in sources]
        name = in_precision(function, real)
        words += [0 if function == _LOAD else OPS[name], register, len(places)]
        words += zero_padded(places, _C.OP_OPERANDS)
        words += struct.unpack("q", struct.pack("d", parameter))
        words += _BORROWED_LOOPS.get(name, (0, 0))
    cost = sum(cost_of(step.function) for step in steps if step.function != _LOAD)
    end = len(words)
    for number, pattern in patterns.items():
        words[starts[number] + 1] = end
        end += len(pattern)
    table = np.concatenate([np.array(words, np.int64), *patterns.values()])
    return FusedOps(table, len(operands), cost * real.itemsize // 4, real)


def _converting_op(fusion: Fusion, steps: list[_Step], along: Shape) -> str | None:
    """The form of a lone CHEAP_OP that takes 16-bit floats as they lie, if the operands suit."""
    dtype = fusion.result.dtype
    if dtype not in dtypes.HALF or fusion.producer or fusion.reduction or len(fusion.ops) > 1:
        return None
    name, inputs = f"{steps[-1].function}_{dtype.name}", zip(fusion.inputs, along, strict=False)
    suit = all(not step or (step == 1 and x.dtype is dtype) for x, step in inputs)
    return name if suit and along[-1] == 1 and name in OPS else None


def _is_transposed(loops: list[tuple[int, Shape]]) -> bool:
    """Whether an input's adjacent elements lie down the rows."""
    if len(loops) < 2:
        return False
    (_, along), (_, down) = loops[:2]
    return any(abs(a) > 1 and d == 1 for a, d in zip(along[:-1], down[:-1], strict=True))


def _shares_deviations(fusion: Fusion, loops: list[tuple[int, Shape]]) -> bool:
    """Whether rows of some length have the same deviations, which a tall block works out once."""
    if len(loops) < 2 or loops[0][0] < SHORT:
        return False
    (_, along), (_, down) = loops[:2]
    variances = [op.operands[2] for op in fusion.ops if op.primitive is prims.standardize]
    return any(along[k] and not down[k] for k in variances if k < len(fusion.inputs))


def _steps(fusion: Fusion) -> list[_Step]:
    steps: list[_Step] = []
    # The step that makes each of the fusion's values. An input is loaded at its first use.
    made: dict[int, int] = {}
    has_producer = fusion.producer is not None

    def emit(function: str, *sources: int, parameter: float = 0.0) -> int:
        steps.append(_Step(function, sources, parameter))
        return len(steps) - 1

    def rounded(step: int, dtype: DType) -> int:
        return emit(_ROUNDINGS[dtype], step) if dtype in _ROUNDINGS else step

    if has_producer:
        made[0] = rounded(emit(_LOAD, _C.TILE), fusion.inputs[0].dtype)
    types = [x.dtype for x in fusion.inputs] + [op.dtype for op in fusion.ops]
    last = len(types) - 1
    for number, op in enumerate(fusion.ops, len(fusion.inputs)):
        for operand in op.operands:
            if operand not in made:
                made[operand] = emit(_LOAD, operand - has_producer)
        sources, attrs = [made[operand] for operand in op.operands], dict(op.attrs)
        if op.primitive in CONVERSIONS:
            step, source = sources[0], types[op.operands[0]]
            if source in dtypes.FLOAT8:
                step = emit(f"from_{source.name}", step)
            if op.dtype in dtypes.FLOAT8:
                step = emit(f"to_{op.dtype.name}", step)
        elif op.primitive is prims.activation_jacobian:
            step = emit(f"{attrs['function']}_slope", *sources)
        else:
            if op.primitive is prims.standardize:
                x, mean, variance, weight, bias = sources
                scale = emit("inverse_deviation", variance, parameter=attrs["eps"])
                sources = [x, mean, emit("multiply", scale, weight), bias]
            step = emit(op.primitive.name, *sources)
        is_stored = number == last and fusion.reduction is None  # which rounds it
        is_exact = op.primitive in _EXACT and all(types[x] is op.dtype for x in op.operands)
        made[number] = step if is_stored or is_exact else rounded(step, op.dtype)
    if made[last] != len(steps) - 1 or steps[-1].function == _LOAD:
        emit("copy", made[last])
    return steps


def _paired(steps: list[_Step]) -> list[_Step]:
    """With one step for each two that the C has a function for, such as `relu_of_add`."""
    reads = Counter(x for step in steps if step.function != _LOAD for x in step.sources)
    kept = dict(enumerate(steps))
    for number, (function, (first, *others), _) in enumerate(steps):
        inner = kept[first] if function != _LOAD and reads[first] == 1 else None
        if inner and (name := f"{function}_of_{inner.function}") in OPS:
            kept[number] = _Step(name, (*kept.pop(first).sources, *others))
    places = {number: place for place, number in enumerate(kept)}
    return [
        x if x.function == _LOAD else x._replace(sources=tuple(map(places.__getitem__, x.sources)))
        for x in kept.values()
    ]


def _registers(steps: list[_Step]) -> list[int]:
    """Each step's register. It is never that of a source, which may be laid out otherwise."""
    reads = [() if step.function == _LOAD else step.sources for step in steps]
    last_use = {source: number for number, sources in enumerate(reads) for source in sources}
    registers: list[int] = []
    free: list[int] = []
    for number, sources in enumerate(reads):
        registers.append(free.pop() if free else max(registers, default=-1) + 1)
        free += {registers[source] for source in sources if last_use[source] == number}
    return registers
