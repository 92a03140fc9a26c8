"""`einsum`, as views and matrix products in the order that opt_einsum finds."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from opwire.array_api.catalog import api
from opwire.array_api.conversion import astype
from opwire.array_api.functions import reductions
from opwire.array_api.promotion import cast, promoted
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import permute_dims, reshape, restrided
from opwire.prims import dtypes
from opwire.prims.layout import Shape


class _Plan(NamedTuple):
    terms: list[str]
    output: str
    extents: dict[str, int]
    # Each step takes the operands at these positions, and appends their product.
    steps: list[tuple[int, ...]]


class _Operand(NamedTuple):
    """A tensor with a distinct label for each axis."""

    tensor: Tensor
    labels: str

    def only(self, kept: str) -> "_Operand":
        """Summed over the other labels."""
        x, labels = self
        axes = [axis for axis, label in enumerate(labels) if label not in kept]
        if not axes:
            return self
        total = (
            reductions.any(x, axes)
            if x.dtype is dtypes.bool_
            else reductions.sum(x, axes, dtype=x.dtype)
        )
        return _Operand(total, "".join(label for label in labels if label in kept))

    def grouped(self, *groups: str) -> Tensor:
        """With one axis for each group of labels."""
        extents = dict(zip(self.labels, self.tensor.shape, strict=True))
        ordered = permute_dims(self.tensor, [self.labels.index(c) for c in "".join(groups)])
        return reshape(ordered, [math.prod(extents[c] for c in group) for group in groups])


@lru_cache(maxsize=1024)
def _plan(subscripts: str, *shapes: Shape) -> _Plan:
    import opt_einsum  # type: ignore[import-untyped]  # noqa: PLC0415

    if (count := subscripts.count(",") + 1) != len(shapes):
        raise ValueError(
            f"{subscripts!r} has {count} terms; expected {len(shapes)}, one an operand"
        )
    inputs, output, _ = opt_einsum.parser.parse_einsum_input((subscripts, *shapes), shapes=True)
    terms = inputs.split(",")
    extents: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        if len(term) != len(shape) or not (term.isalpha() or "..." in subscripts or not term):
            raise ValueError(f"term {term!r} is for shape {shape}; expected a letter for each axis")
        for label, extent in zip(term, shape, strict=True):
            known = extents.get(label, 1)
            if extent != shape[term.index(label)] or (1 not in (known, extent) and known != extent):
                raise ValueError(
                    f"label {label!r} has extents {known} and {extent} in shapes {shapes}; "
                    "expected them to match, or to broadcast between operands"
                )
            extents[label] = extent if known == 1 else known
    if len(shapes) < 3:
        return _Plan(terms, output, extents, [(0, 1)] * (len(shapes) - 1))
    sizes = ([max(extent, 1) for extent in shape] for shape in shapes)
    steps, _ = opt_einsum.contract_path(f"{inputs}->{output}", *sizes, shapes=True)
    return _Plan(terms, output, extents, list(steps))


def _labelled(x: Tensor, term: str, extents: dict[str, int]) -> _Operand:
    """A view along the diagonal of each repeated label, and without the axes that broadcast."""
    strides: dict[str, int] = {}
    for label, extent, stride in zip(term, x.shape, x.strides, strict=True):
        if extent == extents[label]:
            strides[label] = strides.get(label, 0) + stride
    view = restrided(x, [extents[label] for label in strides], list(strides.values()))
    return _Operand(view, "".join(strides))


def _product(left: _Operand, right: _Operand, needed: str, extents: dict[str, int]) -> _Operand:
    left, right = left.only(needed + right.labels), right.only(needed + left.labels)
    stack = "".join(c for c in left.labels if c in right.labels and c in needed)
    summed = "".join(c for c in left.labels if c not in needed)
    rows = "".join(c for c in left.labels if c not in right.labels)
    columns = "".join(c for c in right.labels if c not in left.labels)
    # Stack axes stay apart, since merging them could force a copy.
    first, second = left.grouped(*stack, rows, summed), right.grouped(*stack, summed, columns)
    product, labels = first @ second if summed else first * second, stack + rows + columns
    return _Operand(reshape(product, [extents[c] for c in labels]), labels)


@api()
def einsum(subscripts: str, /, *operands: Any, optimize: object = True) -> Tensor:
    """Sums of products in Einstein's notation, such as "bij,bjk->bik". Never a view.

    `optimize` is accepted for NumPy's sake: a good order is always looked for.
    """
    if not isinstance(subscripts, str) or not operands:
        raise TypeError("expected a string such as 'ij,jk->ik', and then the operands")
    tensors = promoted(*operands)
    terms, output, extents, steps = _plan(subscripts, *(x.shape for x in tensors))
    dtype = tensors[0].dtype
    # 16-bit floats are rounded once, at the end.
    spanned = [
        {c for c, extent in zip(term, x.shape, strict=True) if extent == extents[c]}
        for x, term in zip(tensors, terms, strict=True)
    ]
    summed_early = any(c not in output and sum(c in s for s in spanned) == 1 for c in extents)
    working = dtypes.accumulator(dtype) if len(tensors) > 2 or summed_early else dtype
    pending = [_labelled(cast(x, working), t, extents) for x, t in zip(tensors, terms, strict=True)]
    for step in steps:
        taken = [pending.pop(position) for position in sorted(step, reverse=True)]
        product = taken.pop()
        while taken:
            other = taken.pop()
            needed = output + "".join(x.labels for x in pending + taken)
            product = _product(product, other, needed, extents)
        pending.append(product)
    result = pending[0].only(output).grouped(*output)
    return astype(result, dtype, copy=result.buffer is tensors[0].buffer)
