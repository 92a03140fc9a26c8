import opwire.array_api as xp
from opwire import prims
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import sliced
from opwire.prims.layout import Spec
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, along_axes, linear, or_zero, wide_jvp_rule

along_axes(prims.cumulative_sum)
along_axes(prims.cumulative_prod)
linear(prims.cumulative_sum)


@transpose_rule(prims.cumulative_sum)
def _cumulative_sum_transpose(cotangent: Tensor, x: Spec, *, axis: int) -> Tangents:
    return [xp.flip(xp.cumulative_sum(xp.flip(cotangent, axis), axis), axis)]


@wide_jvp_rule(prims.cumulative_prod, out_for=())
def _cumulative_prod_jvp(tangents: Tangents, x: Tensor, *, out: Tensor, axis: int) -> Tensor:
    # The product rule over spans that double. Dividing `out` by `x` would fail at zeros.
    dx, span = or_zero(tangents[0], x), 1
    while span < x.shape[axis]:
        earlier, later = sliced(x, axis, None, -span), sliced(x, axis, span, None)
        joined = sliced(dx, axis, None, -span) * later + earlier * sliced(dx, axis, span, None)
        dx = xp.concat([sliced(dx, axis, None, span), joined], axis)
        x = xp.concat([sliced(x, axis, None, span), earlier * later], axis)
        span *= 2
    return dx
