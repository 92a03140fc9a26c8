from collections.abc import Iterator, Sequence
from functools import reduce

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.tensor import Tensor
from opwire.transforms.rules.families import Tangents, broadcasting, total, wide_jvp_rule

broadcasting(prims.addr)


def _product_terms(tangents: Tangents, factors: Sequence[Tensor]) -> Iterator[Tensor]:
    for position, tangent in enumerate(tangents):
        if tangent is not None:
            # The small factors first, so that only the last product fills the matrix.
            chosen = [*factors[:position], tangent, *factors[position + 1 :]]
            yield reduce(xp.multiply, sorted(chosen, key=lambda x: x.size))


@wide_jvp_rule(prims.addr, out_for=())
def _addr_jvp(tangents: Tangents, *inputs: Tensor, out: Tensor) -> Tensor | None:
    outer = _product_terms(tangents[:3], inputs[:3])
    return total(*outer, *_product_terms(tangents[3:], inputs[3:]))
