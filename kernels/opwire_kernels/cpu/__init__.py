"""Tuned CPU kernels: Python plans each call, and C runs the inner loops."""

import importlib
import pkgutil

from opwire_kernels.cpu import pieces, stacks
from opwire_kernels.cpu.fused import borrowed, complex_parts
from opwire_kernels.table import offer_the_rest

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if "._" not in _module.name:  # the compiled ones, of which `native` loads one
        importlib.import_module(_module.name)
offer_the_rest(complex_parts.PLANNERS)
offer_the_rest(borrowed.PLANNERS)
offer_the_rest(pieces.PLANNERS)
offer_the_rest(stacks.PLANNERS)
