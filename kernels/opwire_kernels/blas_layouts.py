"""Which matrices OpenBLAS and cuBLAS can read where they lie."""

from opwire.prims.layout import Layout

# Their sizes are 32-bit integers.
INT_LIMIT = 2**31


def blas_form(matrix: Layout) -> tuple[bool, int] | None:
    """Whether BLAS reads the last two axes transposed, and their leading dimension."""
    (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.strides[-2:]
    for transposed, lines, length, between, within in (
        (False, rows, columns, row_step, column_step),
        (True, columns, rows, column_step, row_step),
    ):
        leading = between if lines > 1 else length
        if (within == 1 or length == 1) and length <= leading < INT_LIMIT:
            return transposed, leading
    return None
