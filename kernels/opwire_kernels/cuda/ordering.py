"""A stable sort of keys, as a part of other plans."""

import cupy

from opwire.prims import dtypes
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.portable import on_stream
from opwire_kernels.cuda.recipes import Recipe, View
from opwire_kernels.cuda.rows import Statistic, reduce_rows, row_major
from opwire_kernels.cuda.source import Address, Operands, counter
from opwire_kernels.cuda.streams import CudaStream

# Up to this many comparisons, each key counts those before it. That never waits for the card.
_FEW_PAIRS = 2**24


def ascending_order(recipe: Recipe, keys: View) -> View:
    """For each row of dense (rows, length) keys with no NaN, its positions by rising key."""
    (rows, length), order = keys.shape, recipe.temporary(dtypes.int64, keys.shape)
    if rows * length * length > _FEW_PAIRS:

        def sort(stream: CudaStream, *addresses: int) -> None:
            source, target = (
                cupy.ndarray(x.shape, x.dtype, _pointer(address, x.layout.nbytes, stream))
                for x, address in zip((keys, order), addresses, strict=True)
            )
            with on_stream(stream):
                target[...] = cupy.argsort(source, kind="stable")

        recipe.add(sort, keys, order)
        recipe.waits = True
        recipe.temporaries += 64 * keys.layout.size
        return order
    with recipe.scope():
        pairs, ranks = (rows, length, length), recipe.temporary(dtypes.int64, keys.shape)
        reduce_rows(
            recipe,
            row_major(pairs),
            (2,),
            {
                "own": keys.with_axis(2),
                "other": keys.with_axis(1),
                "ahead": counter(pairs, {1: 1, 2: -1}),
            },
            [Statistic("rank", "plus", "other < own || (other == own && ahead > 0)", dtypes.int32)],
            each_row=[(ranks.with_axis(2), "rank")],
        )
        operands: Operands = {
            "rank": ranks,
            "order": Address(order.narrowed(1, 0, 1)),
            "place": counter(keys.shape, {1: 1}),
        }
        evaluate(recipe, operands, (), prelude="order[rank] = place;", shape=keys.shape)
    return order


def _pointer(address: int, nbytes: int, stream: CudaStream) -> cupy.cuda.MemoryPointer:
    return cupy.cuda.MemoryPointer(
        cupy.cuda.UnownedMemory(address, nbytes, None, stream.streams.index), 0
    )
