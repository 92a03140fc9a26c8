"""MindSpore's API, as of release 1.8 unless `use_release` asks for 2."""

from typing import Any

from opwire.mindspore import context as context
from opwire.mindspore import dtype as dtype
from opwire.mindspore import ops as ops
from opwire.mindspore import paths, release
from opwire.mindspore.compiling import JitConfig as JitConfig
from opwire.mindspore.compiling import jit as jit
from opwire.mindspore.compiling import jit_class as jit_class
from opwire.mindspore.compiling import lazy_inline as lazy_inline
from opwire.mindspore.compiling import recompute as recompute
from opwire.mindspore.context import GRAPH_MODE as GRAPH_MODE
from opwire.mindspore.context import PYNATIVE_MODE as PYNATIVE_MODE
from opwire.mindspore.context import get_context as get_context
from opwire.mindspore.context import set_context as set_context
from opwire.mindspore.differential import *
from opwire.mindspore.dtype import *
from opwire.mindspore.functions.random import get_seed as get_seed
from opwire.mindspore.functions.random import set_seed as set_seed
from opwire.mindspore.parameters import Parameter as Parameter
from opwire.mindspore.parameters import ParameterTuple as ParameterTuple
from opwire.mindspore.release import use_release as use_release
from opwire.mindspore.sparse import COOTensor as COOTensor
from opwire.mindspore.sparse import CSRTensor as CSRTensor
from opwire.mindspore.tensors import Tensor as Tensor
from opwire.mindspore.tensors import tensor as tensor

ms_function, ms_class = jit, jit_class


def __getattr__(name: str) -> Any:
    return release.version() if name == "__version__" else paths.below("", name)
