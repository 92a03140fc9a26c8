from typing import Any

from opwire import prims
from opwire.array_api.dispatch import bind_all
from opwire.array_api.tensor import Tensor
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.rules.families import aligned, no_derivative

no_derivative(prims.adam_step, "take the step outside the function that is differentiated")


@batch_rule(prims.adam_step)
def _adam_batch(batch: Batch, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
    tensors, numbers = batch.everywhere(*inputs)[:4], aligned(inputs, batch.has_axis)[4:]
    return bind_all(prims.adam_step, tensors + numbers, attrs)
