"""Tells libraries from the user's own code. Guards take a library's code and globals as fixed."""

import sys
from functools import cache
from pathlib import PurePath
from types import FunctionType, ModuleType

OURS = ("opwire", "opwire_kernels", "opwire_service")
_KNOWN = frozenset((*OURS, *sys.stdlib_module_names, "ml_dtypes", "numpy", "scipy", "torch"))
_INSTALLED_IN = frozenset(("site-packages", "dist-packages"))

# Packages that have had a function compiled.
_own_packages: set[str] = set()


def note_own_code(module: object) -> None:
    _own_packages.add(_package_of(module))


def is_library(module: object) -> bool:
    """Whether the module of this name is one. An installed package may also be the user's own."""
    package = _package_of(module)
    return package in _KNOWN or (package not in _own_packages and _is_third_party(str(module)))


@cache
def _is_third_party(module: str) -> bool:
    names = getattr(sys.modules.get(module), "__dict__", {})
    is_installed = not _INSTALLED_IN.isdisjoint(PurePath(names.get("__file__") or "").parts)
    return is_installed and not any(map(_is_ours, list(names.values())))


def _is_ours(value: object) -> bool:
    if type(value) is ModuleType:
        return _package_of(value.__name__) in OURS
    return type(value) in (FunctionType, type) and _package_of(value.__module__) in OURS


def _package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""
