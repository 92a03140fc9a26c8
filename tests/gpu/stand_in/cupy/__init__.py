from types import SimpleNamespace

from simulated.functions import argsort as argsort
from simulated.memory import ndarray as ndarray

from cupy import cuda as cuda

_plan_cache = SimpleNamespace(set_size=lambda size: None)
fft = SimpleNamespace(config=SimpleNamespace(get_plan_cache=lambda: _plan_cache))
