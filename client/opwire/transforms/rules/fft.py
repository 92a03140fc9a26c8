import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.fft import resized
from opwire.prims.layout import Shape, Spec
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, along_axes, linear

for _primitive in (prims.fft, prims.rfft, prims.irfft):
    linear(_primitive)
    along_axes(_primitive)


@transpose_rule(prims.fft)
def _fft_transpose(cotangent: Tensor, x: Spec, **attrs: object) -> Tangents:
    return [cast(bind(prims.fft, cotangent, **attrs), x.dtype)]  # its matrix is symmetric


@transpose_rule(prims.rfft)
def _rfft_transpose(cotangent: Tensor, x: Spec, *, axes: Shape, norm: str) -> Tangents:
    whole = resized(cotangent, {axes[-1]: x.shape[axes[-1]]})
    return [xp.real(bind(prims.fft, whole, axes=axes, inverse=False, norm=norm))]


@transpose_rule(prims.irfft)
def _irfft_transpose(
    cotangent: Tensor, x: Spec, *, axes: Shape, length: int, norm: str
) -> Tangents:
    spectrum = bind(prims.rfft, cotangent, axes=axes, norm=prims.OPPOSITE_NORM[norm])
    # Each frequency stands for its negative too, unless that is itself.
    frequency = xp.arange(x.shape[axes[-1]], device=cotangent.device)
    uses = cast(xp.where(2 * frequency % length == 0, 1, 2), x.dtype)
    return [xp.conj(spectrum) * xp.expand_dims(uses, range(1, x.ndim - axes[-1]))]
