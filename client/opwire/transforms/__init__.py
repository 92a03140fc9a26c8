"""Function transforms, called as JAX's are."""

from opwire.transforms import rules as rules
from opwire.transforms.batching import vmap
from opwire.transforms.forward import jvp
from opwire.transforms.reverse import grad, value_and_grad, vjp

__all__ = ["grad", "jvp", "value_and_grad", "vjp", "vmap"]
