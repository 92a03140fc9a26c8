"""Tuned CPU kernels: Python plans each call, and C runs the inner loops."""

import importlib
import pkgutil

from opwire_kernels.cpu import borrowed, complex_parts, pieces, stacks
from opwire_kernels.table import offer_the_rest

for _module in pkgutil.iter_modules(__path__):
    if not _module.name.startswith("_"):  # the compiled ones, of which `native` loads one
        importlib.import_module(f"{__name__}.{_module.name}")
offer_the_rest(complex_parts.PLANNERS)
offer_the_rest(borrowed.PLANNERS)
offer_the_rest(pieces.PLANNERS)
offer_the_rest(stacks.PLANNERS)
