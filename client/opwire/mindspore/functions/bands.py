"""Diagonals and bands of matrices.

A band is stored with its highest diagonal first, each filled up to the length of the longest.
"""

import numpy as np

import opwire.array_api as xp
from opwire.array_api.arguments import integers, require_choice
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.promotion import single, stored
from opwire.mindspore.functions.registry import Ints, Operand, operator
from opwire.prims.core import require_rank, require_shape
from opwire.wire.pieces import Array


def _limits(k: Ints | Tensor) -> tuple[int, int]:
    limits = integers("k", k.tolist() if isinstance(k, Tensor) else k)
    if len(limits) not in (1, 2) or limits[0] > limits[-1]:
        raise ValueError(f"k is {limits}; expected one diagonal, or the lowest and the highest")
    return limits[0], limits[-1]


def _cells(x: Tensor, k: Ints | Tensor, align: str) -> tuple[Array, Array, Array]:
    """For each place in the stored band: its row and column in `x`, and whether it has one."""
    require_choice("align", align, ("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"))
    require_rank("x", x.layout.spec, 2)
    (low, high), (rows, columns) = _limits(k), x.shape[-2:]
    if low <= -rows or high >= columns:
        raise ValueError(f"k spans {low} to {high}; expected {1 - rows} to {columns - 1}")
    offsets = np.arange(high, low - 1, -1)[:, None]
    top, left = np.maximum(-offsets, 0), np.maximum(offsets, 0)
    lengths = np.minimum(rows - top, columns - left)
    to_right = np.where(offsets > 0, align.startswith("RIGHT"), align.endswith("RIGHT"))
    steps = np.arange(lengths.max()) - to_right * (lengths.max() - lengths)
    real = (steps >= 0) & (steps < lengths)
    cells = (top + steps) * real, (left + steps) * real, real
    return (cells[0][0], cells[1][0], real[0]) if low == high else cells


@operator()
def matrix_diag_part(
    x: Tensor, k: Ints | Tensor = 0, padding_value: Operand = 0, align: str = "RIGHT_LEFT"
) -> Tensor:
    """The diagonal `k`, or the band from `k[0]` to `k[1]`, of each matrix."""
    rows, columns, real = _cells(x, k, align)
    return xp.where(real, x[..., rows, columns], single("padding_value", padding_value, x.dtype))


@operator()
def matrix_set_diag(
    x: Tensor, diagonal: Tensor, k: Ints | Tensor = 0, align: str = "RIGHT_LEFT"
) -> Tensor:
    """A copy of `x` with the diagonal or band `k` replaced."""
    rows, columns, real = _cells(x, k, align)
    require_shape("diagonal", diagonal.layout.spec, x.shape[:-2] + real.shape)
    flat = x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
    values = stored("diagonal", diagonal, x)[..., real]
    return xp.scatter(flat, (rows * x.shape[-1] + columns)[real], values, -1).reshape(x.shape)


@operator()
def matrix_diag(
    x: Tensor,
    k: Ints | Tensor = 0,
    num_rows: int = -1,
    num_cols: int = -1,
    padding_value: Operand = 0,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    """Matrices with `x` as their diagonal or band `k`. A size of -1 is inferred."""
    low, high = _limits(k)
    band_rank = 1 if low == high else 2
    require_rank("x", x.layout.spec, band_rank)
    least = x.shape[-1] - min(high, 0), x.shape[-1] + max(low, 0)
    given = int(num_rows), int(num_cols)
    inferred = (max(least),) * 2 if given == (-1, -1) else least
    size = [default if n == -1 else n for n, default in zip(given, inferred, strict=True)]
    filler = single("padding_value", padding_value, x.dtype)
    background = xp.broadcast_to(filler.to_device(x.device), (*x.shape[:-band_rank], *size))
    return matrix_set_diag(background, x, (low, high), align)


@operator()
def matrix_band_part(x: Tensor, lower: int, upper: int) -> Tensor:
    """Zero all but `lower` diagonals below the main one and `upper` above. Negative keeps all."""
    require_rank("x", x.layout.spec, 2)
    x = x if lower < 0 else xp.triu(x, -int(lower))
    return x if upper < 0 else xp.tril(x, int(upper))


@operator()
def diag(input_x: Tensor) -> Tensor:
    """A tensor of twice the rank, with `input_x` where both halves of the index agree."""
    require_rank("input_x", input_x.layout.spec, 1)
    return xp.diag(input_x.reshape(-1)).reshape(input_x.shape * 2)


@operator()
def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    """With zeros above `diagonal`."""
    return xp.tril(x, diagonal)


@operator()
def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    """With zeros below `diagonal`."""
    return xp.triu(x, diagonal)
