"""Function transforms, called as JAX's are."""

from opwire.transforms import rules as rules
from opwire.transforms.reverse import grad as grad

__all__ = ["grad"]
