"""Tuned CPU kernels: Python plans each call, and C runs the inner loops."""

import importlib
import pkgutil

from opwire_kernels.cpu import pieces

for _module in pkgutil.iter_modules(__path__):
    if not _module.name.startswith("_"):  # the compiled ones, of which `native` loads one
        importlib.import_module(f"{__name__}.{_module.name}")
pieces.take_the_rest()
