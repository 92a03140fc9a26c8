"""Function transforms, called as JAX's are."""

from opwire.transforms import rules as rules
from opwire.transforms.batching import vmap
from opwire.transforms.compiling import compile
from opwire.transforms.custom import custom_vjp
from opwire.transforms.forward import jvp
from opwire.transforms.jacobians import hessian, jacfwd, jacrev
from opwire.transforms.reverse import grad, value_and_grad, vjp
from opwire.transforms.stopping import stop_gradient
from opwire.transforms.taylor import jet
from opwire.transforms.trees import register_tree_node

__all__ = [
    "compile", "custom_vjp", "grad", "hessian", "jacfwd", "jacrev", "jet", "jvp",
    "register_tree_node", "stop_gradient", "value_and_grad", "vjp", "vmap",
]  # fmt: skip
