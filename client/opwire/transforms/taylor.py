"""Taylor mode: each value carries its derivatives along a curve, up to some order.

No primitive has a rule of its own here. The derivative of a result is its jvp rule applied to the
inputs' derivatives, so running that rule on series gives the result's series, one order behind.
The series inside a rule are lazy and shared: `sin` needs `cos`, which needs the same `sin` again,
and each term of each is worked out once. That keeps the work polynomial in the order.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from math import comb
from typing import Any, TypeAlias

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind_all
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import Trace, Tracer, Values, tensor_of
from opwire.prims import dtypes
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Spec
from opwire.transforms.boundary import (
    argument,
    argument_tuple,
    copy_or_zeros,
    differentiable_inputs,
    differentiable_outputs,
    left_unwritten,
    row_major,
    tensors_like,
)
from opwire.transforms.forward import (
    BILINEAR,
    LINEAR,
    DerivativeTrace,
    Varying,
    output_tangents,
    require_no_float8,
)
from opwire.transforms.rules.families import difference, or_zero, total

# Gives a series' derivative of one order, from 1 up. None stands for zero.
Terms: TypeAlias = Callable[[int], Tensor | None]


class Series(Varying):
    __slots__ = ("more", "terms")

    def __init__(self, trace: Trace, primal: Tensor, more: Terms | None = None) -> None:
        super().__init__(trace, primal)
        self.terms: list[Tensor | None] = [primal]
        self.more = more

    def term(self, order: int) -> Tensor | None:
        while len(self.terms) <= order:
            self.terms.append(self.more(len(self.terms)) if self.more else None)
        return self.terms[order]


def _term(x: Tracer | Tensor | None, order: int) -> Tensor | None:
    if isinstance(x, Series):
        return x.term(order)
    return x if isinstance(x, Tensor) and not order else None


def _leibniz(
    product: Callable[[Tensor, Tensor], Tensor], x1: Any, x2: Any, order: int, *, count: int
) -> Tensor | None:
    """The first `count` summands of a product's derivative, from the lowest order of `x1` up."""
    summands = []
    for first in range(count):
        left, right = _term(x1, first), _term(x2, order - first)
        if left is not None and right is not None:
            summand = product(left, right)
            summands.append(summand * float(comb(order, first)) if 0 < first < order else summand)
    return total(*summands)


def _identity(x: Tracer | Tensor) -> Hashable:
    if isinstance(x, Tracer):
        return x
    return x.buffer.traced or x.buffer.handle, x.buffer.version, x.layout, x.offset


class TaylorTrace(DerivativeTrace):
    def __init__(self, order: int) -> None:
        super().__init__()
        self.order = order
        # The calls and derivatives met while one of the function's own calls is being expanded.
        self._calls: dict[Hashable, list[Series | Tensor]] = {}
        self._derivatives: dict[Series, Series] = {}
        self._expanding = False

    def process(
        self, primitive: Primitive, inputs: Values, attrs: Attrs, outputs: Sequence[Spec]
    ) -> Values:
        if self._expanding:
            return self._lazily(primitive, inputs, attrs)
        self._expanding = True
        try:
            results = self._lazily(primitive, inputs, attrs)
            for result in results:
                _term(result, self.order)
            if primitive is prims.view:  # its value shares the input's memory
                return results
            return [x if _varies(x) else _primal(x) for x in results]
        finally:
            # A series that is defined by its own earlier terms is a reference cycle until now.
            for made in self._calls.values():
                for x in made:
                    if isinstance(x, Series):
                        x.more = None
            self._calls, self._derivatives, self._expanding = {}, {}, False

    def _lazily(self, primitive: Primitive, inputs: Values, attrs: Attrs) -> list[Series | Tensor]:
        key = (primitive, *map(_identity, inputs), *attrs.items())
        if key not in self._calls:
            primals: list[Any] = [_term(x, 0) for x in inputs]
            values = bind_all(primitive, primals, attrs)
            require_no_float8(values)
            results = [Series(self, x) if x.dtype in dtypes.INEXACT else x for x in values]
            terms = cache(self._expansion(primitive, inputs, results, attrs))
            for place, result in enumerate(results):
                if isinstance(result, Series):
                    result.more = lambda order, place=place: terms(order)[place]
            self._calls[key] = results
        return self._calls[key]

    def _expansion(
        self, primitive: Primitive, inputs: Sequence[Any], results: Sequence[Any], attrs: Attrs
    ) -> Callable[[int], Sequence[Tensor | None]]:
        """A function from an order to that derivative of each result."""

        def linear(order: int) -> Sequence[Tensor | None]:
            tangents = [_term(x, order) for x in inputs]
            if all(tangent is None for tangent in tangents):
                return [None] * len(results)
            primals, values = ([_primal(x) for x in side] for side in (inputs, results))
            return output_tangents(primitive, tangents, primals, values, attrs)

        def bilinear(order: int) -> Sequence[Tensor | None]:
            def product(*factors: Tensor) -> Tensor:
                return bind_all(primitive, [*factors, *inputs[2:]], attrs)[0]

            return [_leibniz(product, inputs[0], inputs[1], order, count=order + 1)]

        def quotient(order: int) -> Sequence[Tensor | None]:
            """The product rule for result · x2 = x1, solved for its last summand."""
            known = _leibniz(xp.multiply, results[0], inputs[1], order, count=order)
            rest = difference(_term(inputs[0], order), known)
            if rest is None:
                return [None]
            return [xp.broadcast_to(rest / _primal(inputs[1]), results[0].spec.shape)]

        @cache
        def derivatives() -> list[Tracer | Tensor | None]:
            tangents = [self._derivative(x) if isinstance(x, Series) else None for x in inputs]
            operands, values = ([_tensor(x) for x in side] for side in (inputs, results))
            found = output_tangents(primitive, tangents, operands, values, attrs)
            return [None if x is None else self.tracer_of(x) for x in found]

        if primitive in LINEAR:
            return linear
        if primitive in BILINEAR:
            return bilinear
        if primitive is prims.divide:  # its rule divides again, a level deeper for each order
            return quotient
        return lambda order: [_term(x, order - 1) for x in derivatives()]

    def _derivative(self, x: Series) -> Tensor:
        if x not in self._derivatives:
            first = or_zero(x.term(1), x.primal)
            self._derivatives[x] = Series(self, first, lambda order: x.term(order + 1))
        return _tensor(self._derivatives[x])

    def join(self, primal: Tensor, *derivatives: Tensor) -> Tensor:
        series = Series(self, row_major(primal))
        series.terms += map(row_major, derivatives)
        return argument(series, primal.buffer.context, primal.layout)


def _varies(x: Series | Tensor) -> bool:
    return isinstance(x, Series) and any(term is not None for term in x.terms[1:])


def _primal(x: Series | Tensor) -> Tensor:
    return x.primal if isinstance(x, Series) else x


def _tensor(x: Series | Tensor) -> Tensor:
    return tensor_of(x, _primal(x).buffer.context)


def jet(fun: Callable[..., Any], primals: Any, series: Any) -> tuple[Any, Any]:
    """`fun(*primals)` and its derivatives along a curve through `primals`.

    `series[i][k]` is derivative k + 1 of the curve's argument i, not divided by a factorial.
    Returns the result, and the same tree with a list of derivatives in place of each tensor.
    """
    primals = argument_tuple("jet", "primals", primals)
    series = argument_tuple("jet", "series", series)
    lengths = [len(terms) for terms in series]
    if len(lengths) != len(primals) or len(set(lengths)) != 1:
        raise ValueError(
            f"opwire.jet: series has lengths {lengths}; "
            f"expected one and the same length for each of the {len(primals)} primals"
        )
    points, rebuild = differentiable_inputs("jet", primals)
    by_order = [
        tensors_like("jet", "series", rebuild(points), terms) for terms in zip(*series, strict=True)
    ]
    given = [x for tensors in (points, *by_order) for x in tensors]
    with left_unwritten("jet", given), TaylorTrace(lengths[0]) as trace:
        returned = fun(*rebuild(map(trace.join, points, *by_order)))
        outputs, rebuild, _ = differentiable_outputs("jet", returned, has_aux=False)
        found: list[Any] = [trace.tracer_of(x) for x in outputs]
        orders = range(1, trace.order + 1)
        return (
            rebuild(_primal(x).copy() for x in found),
            rebuild([copy_or_zeros(_term(x, k), _primal(x)) for k in orders] for x in found),
        )
