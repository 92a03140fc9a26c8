import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Spec
from opwire.transforms.rules.composed import differentiated_as
from opwire.transforms.rules.families import no_batching, zero

no_batching(prims.csr_matmul, "put the batch among the columns of the dense matrix")


@differentiated_as(prims.csr_matmul)
def _csr_matmul(values: Tensor, indices: Tensor, pointers: Tensor, b: Tensor) -> Tensor:
    entries = xp.arange(values.size, dtype=pointers.dtype, device=pointers.device)
    rows = xp.searchsorted(pointers[1:], entries, side="right")
    nothing = zero(Spec(b.dtype, (pointers.size - 1, b.shape[1])))
    terms = values[:, None] * xp.take(b, indices, axis=0)
    return bind(prims.scatter, nothing, terms, rows, axis=0, mode="add")
