import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

_REPLACED = ("cupy", "cupyx", "cuda", "simulated", "opwire_kernels.cuda")
# A process can load only one simulated card, since its kernels find it by global symbols.
_loaded = {}


def _take_modules():
    names = [x for x in sys.modules if any(f"{x}.".startswith(f"{top}.") for top in _REPLACED)]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture(scope="module")
def stand_in():
    """Until the module's tests end, `cuda:0` is the simulated card. These are its controls."""
    path, real = Path(__file__).with_name("stand_in"), _take_modules()
    sys.modules.update(_loaded)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path)
        parts = ("functions", "memory", "streams")
        yield SimpleNamespace(
            path=path, **{name: importlib.import_module(f"simulated.{name}") for name in parts}
        )
    _loaded.update(_take_modules())
    sys.modules.update(real)
