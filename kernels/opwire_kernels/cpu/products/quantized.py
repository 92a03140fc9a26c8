"""Plans csrc/kernels/products/quantized.c. quantized.h explains its pieces and chunks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import (
    MULTIPLIES_PAIRS,
    MULTIPLIES_QUADS,
    THREADS,
    Constants,
    ceil_div,
    launch,
    share,
)
from opwire_kernels.cpu.nests import ELEMENT_TYPES, NEST_DTYPES
from opwire_kernels.cpu.products.contraction import PANEL, TERMS_PER_ELEMENT, TILE_ROWS, Arithmetic
from opwire_kernels.cpu.staging import aligned
from opwire_kernels.table import Packing, Plan, tuned

_C = Constants("quantized")
_SHIFTS = {"none": _C.NO_SHIFT, "zero_points": _C.ZERO_POINTS, "offsets": _C.OFFSETS}
_TERM_BYTES = {Arithmetic.FLOATS: 4, Arithmetic.PAIRS: 2, Arithmetic.QUADS: 1}
# The fewest rows that repay unpacking a panel once more, for the sake of another task.
_LEAST_ROW_BLOCK = 48
# Rounding an activation takes as long as moving this many.
_ROUNDING_COST = 8


def _arithmetic(x: Layout, bits: int, *, rounds: bool) -> Arithmetic:
    if rounds:
        has_quads = MULTIPLIES_QUADS or (_C.HAS_SMALL_QUADS and bits == 4)
        return Arithmetic.QUADS if has_quads else Arithmetic.FLOATS
    pairs = MULTIPLIES_PAIRS and x.dtype is dtypes.bfloat16
    return (
        Arithmetic.PAIRS if pairs and (bits == 4 or x.shape[0] > _C.FEW_ROWS) else Arithmetic.FLOATS
    )


def _piece(depth: int, sizes: list[int]) -> int | None:
    """The length of a piece. `sizes` are those of the groups, each a multiple of the next."""
    whole, cuts = _C.WHOLE_TERMS, [size for size in sizes if size < depth]
    if not cuts:
        return ceil_div(depth, ceil_div(depth, _C.CHUNK) * whole) * whole
    return next((n for n in range(_C.CHUNK, 0, -whole) if cuts[-1] % n == 0), None)


def _operand(x: Layout) -> tuple[int, int, int]:
    return ELEMENT_TYPES[x.dtype], x.strides[0], x.strides[-1]


def _blocks(rows: int, panels: int, cost: int) -> tuple[int, int]:
    """The rows and the panels of a task."""
    _, wanted = share(rows * panels, ceil_div(cost, rows * panels))
    down = min(ceil_div(wanted, panels), rows // _LEAST_ROW_BLOCK, THREADS)
    down = max(down, ceil_div(rows, _C.MOST_ROWS))
    return ceil_div(rows, down * TILE_ROWS) * TILE_ROWS, max(panels * down // wanted, 1)


@tuned(prims.quantized_matmul)
def _quantized_matmul(
    x: Layout,
    weight: Layout,
    *rest: Layout,
    out: Layout,
    bits: int,
    group_size: int,
    shift: str,
    activation_group_size: int,
) -> Plan | None:
    (rows, depth), columns, shifts = x.shape, out.shape[1], int(shift != "none")
    piece = _piece(depth, [group_size, activation_group_size or group_size])
    is_readable = x.dtype in NEST_DTYPES and all(y.dtype in ELEMENT_TYPES for y in rest)
    if piece is None or not is_readable or not out.contiguous:
        return None
    arithmetic = _arithmetic(x, bits, rounds=activation_group_size > 0)
    pieces, panels = ceil_div(depth, piece), ceil_div(columns, PANEL)
    chunks = ceil_div(pieces, _C.CHUNK // piece)
    chunk_pieces = ceil_div(pieces, chunks)
    held = chunks * chunk_pieces * rows
    summaries_at = aligned(held * piece * _TERM_BYTES[arithmetic])
    # Without shifts or a bias, the scales fill their place and are not read as one.
    by_group = [
        y.broadcast((columns, ceil_div(depth, group_size))) for y in (rest[0], rest[shifts])
    ]
    bias = rest[1 + shifts :]
    fields: dict[str, Any] = {
        "operands": np.array([*map(_operand, (x, weight, *by_group, *bias))], np.int64),
        "rows": rows,
        "columns": columns,
        "depth": depth,
        "terms": pieces * piece,
        "bits": bits,
        "paired_across": weight.shape[0] != columns,
        "shift": _SHIFTS[shift],
        "has_bias": bool(bias),
        "arithmetic": arithmetic,
        "is_packed": False,
        "piece": piece,
        "chunk_pieces": chunk_pieces,
        "group_pieces": ceil_div(group_size, piece),
        "rounded_pieces": ceil_div(activation_group_size, piece),
        "summaries_at": summaries_at,
        "workspaces_at": summaries_at + aligned(held * _C.SUMMARY_BYTES),
        "panel_block": 1,
    }
    row_block, tasks = share(rows, depth * (_ROUNDING_COST if activation_group_size else 1))
    stage = launch("stage_activations", tasks, x.size, **fields, row_block=row_block)
    nbytes = panels * PANEL * pieces * piece * bits // 8
    cost = nbytes + out.size * depth // TERMS_PER_ELEMENT + out.size
    fields["row_block"], fields["panel_block"] = _blocks(rows, panels, cost)
    tasks = ceil_div(rows, fields["row_block"]) * ceil_div(panels, fields["panel_block"])

    def runner(*, is_packed: bool) -> Callable[..., None]:
        multiply = launch("quantized_matmul", tasks, cost, **fields | {"is_packed": is_packed})

        def run(x: Array, weight: Array, *rest: Array, out: Array, scratch: Array) -> None:
            arrays = (x, weight, rest[0], rest[shifts], rest[-1], out, scratch)
            stage(arrays)
            multiply(arrays)

        return run

    fill = launch("pack_quantized", panels, nbytes, **fields)
    form = ("codes", bits, depth, fields["terms"])
    packing = Packing(
        1, form, nbytes, lambda w, out: fill((w,) * 5, out, w), runner(is_packed=True)
    )
    scratch = fields["workspaces_at"] + _C.WORKSPACE_BYTES * (THREADS if tasks > 1 else 1)
    return Plan(runner(is_packed=False), scratch, packing=packing)
