from collections.abc import Iterator, Sequence
from functools import reduce

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.tensor import Tensor
from opwire.transforms.forward import jvp_rule
from opwire.transforms.rules.families import Tangents, broadcasting, total

broadcasting(prims.addr)


def _product_terms(tangents: Tangents, factors: Sequence[Tensor]) -> Iterator[Tensor]:
    for position, tangent in enumerate(tangents):
        if tangent is not None:
            # The small factors first, so that only the last product fills the matrix.
            chosen = [*factors[:position], tangent, *factors[position + 1 :]]
            yield reduce(xp.multiply, sorted(chosen, key=lambda x: x.size))


@jvp_rule(prims.addr)
def _addr_jvp(tangents: Tangents, *inputs: Tensor, out: Tensor) -> Tensor | None:
    outer = _product_terms(tangents[:3], inputs[:3])
    tangent = total(*outer, *_product_terms(tangents[3:], inputs[3:]))
    return None if tangent is None else xp.broadcast_to(tangent, out.shape)
