"""Each primitive's derivative and batching rules, in a module named as the primitive's is."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
