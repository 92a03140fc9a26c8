"""Second names for packages, under which their submodules can be imported too."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_targets: dict[str, str] = {}


def _resolved(name: str) -> str:
    for second_name, target in _targets.items():
        if f"{name}.".startswith(f"{second_name}."):
            return _resolved(target + name.removeprefix(second_name))
    return name


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        real_name = _resolved(name)
        if real_name == name or (real := importlib.util.find_spec(real_name)) is None:
            return None
        is_package = real.submodule_search_locations is not None
        return ModuleSpec(name, self, origin=real.origin, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        become(module.__name__, _resolved(module.__name__))


_finder = _Aliases()


def alias(name: str, target: str) -> None:
    """From now on, importing `name` or anything below it gives the same module as `target` does."""
    _targets[name] = target
    if _finder not in sys.meta_path:
        # First, or the path finder would load each submodule again under its second name.
        sys.meta_path.insert(0, _finder)


def become(name: str, target: str) -> ModuleType:
    """Have the import of `name` that is under way end with the module `target`."""
    module = sys.modules[name] = importlib.import_module(target)
    return module


def stand_in(name: str, target: str) -> ModuleType:
    """What a module of `stand_ins` calls to give way to `target`, submodules included."""
    alias(name, target)
    return become(name, target)
