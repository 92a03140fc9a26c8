"""The explicit gradients of attention, from what the forward call saved."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind_all
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import innermost
from opwire.prims import dtypes
from opwire.prims.core import require_same_dtype
from opwire.torch_npu.attention.layouts import Packing, Sizes
from opwire.torch_npu.attention.scoring import Attended, Scoring
from opwire.torch_npu.operands import shaped
from opwire.torch_npu.quantization.formats import divided
from opwire.transforms import vjp


class Problem(NamedTuple):
    """A checked call, which can be run forwards or backwards."""

    scoring: Scoring
    # The query, key and value, by heads.
    operands: tuple[Tensor, Tensor, Tensor]
    # Those of the queries and of the keys: for `Scoring.packed`, or else for `Scoring.padded`.
    packings: tuple[Packing, Packing] | None = None
    sizes: tuple[Sizes | None, Sizes | None] = (None, None)

    def attended(self) -> Attended:
        if self.packings is None:
            return self.scoring.padded(*self.operands, *self.sizes)
        return self.scoring.packed(*self.operands, *self.packings)

    def gradients(self, saved: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """`saved` has the result's gradient, the result, and both statistics with a last axis."""
        scoring, (query, key, value), mask = self.scoring, self.operands, None
        require_same_dtype(query=query.layout.spec, key=key.layout.spec, value=value.layout.spec)
        if self.packings is None:
            first, end = scoring.limits(query, key.shape[2], *self.sizes)
            mask = scoring.mask(query, key.shape[2])
        elif scoring.needs_padding(*self.packings):
            queries, keys = self.packings
            operands = queries.padded(query), keys.padded(key), keys.padded(value)
            padded = Problem(
                scoring._replace(cuts=True), operands, None, (queries.sizes, keys.sizes)
            )
            of_query, *others = padded.gradients([queries.padded(x) for x in saved])
            return queries.packed(of_query), *map(keys.packed, others)
        else:
            first, end = scoring.packed_limits(*self.packings)
        dtype = dtypes.accumulator(query.dtype)
        inputs = [
            *[cast(x, dtype) for x in (*saved[:2], saved[2][..., 0], saved[3][..., 0])],
            *map(wide, self.operands),
            scalar(0, dtypes.int64) if first is None else first,
            scalar(key.shape[2], dtypes.int64) if end is None else end,
            *([] if mask is None else [mask]),
        ]
        found = bind_all(prims.attention_backward, inputs, {"scale": scoring.scale})
        return tuple(cast(x, query.dtype) for x in found)


def share_of_gradients(
    posed: Callable[..., Problem], whole: Attended, grad: Tensor, *inputs: Tensor
) -> Any:
    """The gradients of `inputs`, whose attention is a part of `whole`, given `grad` of that."""
    problems = []

    def by_heads(*values: Tensor) -> tuple[Tensor, ...]:
        problems.append(posed(*values))
        return problems[0].operands

    operands, pullback = vjp(by_heads, *inputs)
    problem = problems[0]._replace(operands=operands)
    rows, scoring = operands[0].shape[:3], problem.scoring
    for name, x in (("the forward result", whole.result), ("its gradient", grad)):
        shaped(name, x, *rows, operands[2].shape[3])
    statistics = [shaped("a saved statistic", x, *rows)[..., None] for x in whole[1:]]
    # The primitive's own derivatives hold only if these keys are all that there are.
    is_transformed = innermost([*inputs, *whole, grad]) is not None
    if is_transformed or scoring.bias or scoring.dropout or scoring.sinks is not None:
        return _through_scores(posed, whole, grad, inputs)
    return pullback(problem.gradients([grad, whole.result, *statistics]))


def _through_scores(
    posed: Callable[..., Problem], whole: Attended, grad: Tensor, inputs: Sequence[Tensor]
) -> Any:
    """The part's result counts by its share of the weights, which moves with its scores."""

    def part(*values: Tensor) -> tuple[Tensor, Tensor]:
        found = posed(*values).attended()
        return found.result, found.log_sum_exp()

    (result, own), pullback = vjp(part, *inputs)
    weight = xp.where(own == -math.inf, 0, xp.exp(own - whole.largest[..., None]))
    share = divided(weight, whole.total[..., None])
    moved = xp.sum((wide(result) - wide(whole.result)) * wide(grad), -1, keepdims=True)
    return pullback((cast(wide(grad) * share, result.dtype), cast(moved * share, own.dtype)))
