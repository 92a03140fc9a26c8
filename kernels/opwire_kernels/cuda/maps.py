"""The kernel that works out expressions at each element."""

import math

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, axes_by_stride
from opwire_kernels.cuda.recipes import Recipe, View
from opwire_kernels.cuda.source import Operands, Results, Source, c_type, mentioned

_THREADS = 256
# From this size on, a thread loads several elements at once to keep the memory busy.
_MANY_ELEMENTS = 2**19

_BODY = """
const index size = {size}, origin = (index)blockIdx.x * ({threads} * {each}) + threadIdx.x;
{registers}
#pragma unroll
for (int turn = 0; turn < {each}; turn++) {{
    const index item = origin + turn * {threads};
    if (item < size) {{ {locate}
        {loads} }}
}}
if (fault->kind) return;
#pragma unroll
for (int turn = 0; turn < {each}; turn++) {{
    const index item = origin + turn * {threads};
    if (item < size) {{ {locate}
        {values}
        {prelude}
        {stores} }}
}}
"""


def evaluate(
    recipe: Recipe,
    operands: Operands,
    results: Results,
    *,
    prelude: str = "",
    real: DType = dtypes.float32,
    shape: Shape | None = None,
    header: str = "",
) -> None:
    """Run `prelude`, then store each result, at every element of the first result or of `shape`.

    A result may be the very memory of an operand.
    """
    order = (
        range(len(shape)) if shape is not None else axes_by_stride(results[0][0].layout, math.inf)
    )
    shape = results[0][0].shape if shape is None else shape
    operands = mentioned(operands, [prelude, *(text for _, text in results)])
    source = Source(shape, operands, results, real)
    loaded = {name: x for name, x in operands.items() if isinstance(x, View)}
    size, widest = math.prod(shape), max((x.dtype.itemsize for x in loaded.values()), default=4)
    each = 1 if size < _MANY_ELEMENTS or header else 8 if widest < 4 else 4
    body = _BODY.format(
        size=source.number(size),
        threads=_THREADS,
        each=each,
        registers="\n".join(f"{c_type(x.dtype)} {name}_raw[{each}];" for name, x in loaded.items()),
        locate=source.locate("item", order, "at"),
        loads="\n".join(f"{name}_raw[turn] = {name}_data[{name}_at];" for name in loaded),
        values=source.values("{0}_raw[turn]"),
        prelude=prelude,
        stores=source.stores(source.results),
    )
    source.launch(recipe, body, (-(-size // (_THREADS * each)),), _THREADS, header)
