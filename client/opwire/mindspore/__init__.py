"""MindSpore's functional API, as of release 1.8."""

import importlib
from typing import Any

from opwire.mindspore import context as context
from opwire.mindspore import dtype as dtype
from opwire.mindspore import ops as ops
from opwire.mindspore.context import GRAPH_MODE as GRAPH_MODE
from opwire.mindspore.context import PYNATIVE_MODE as PYNATIVE_MODE
from opwire.mindspore.context import get_context as get_context
from opwire.mindspore.context import jit as jit
from opwire.mindspore.context import set_context as set_context
from opwire.mindspore.differential import *
from opwire.mindspore.dtype import *
from opwire.mindspore.functions.random import get_seed as get_seed
from opwire.mindspore.functions.random import set_seed as set_seed
from opwire.mindspore.sparse import COOTensor as COOTensor
from opwire.mindspore.sparse import CSRTensor as CSRTensor
from opwire.mindspore.tensors import Parameter as Parameter
from opwire.mindspore.tensors import ParameterTuple as ParameterTuple
from opwire.mindspore.tensors import Tensor as Tensor
from opwire.mindspore.tensors import tensor as tensor

__version__ = "1.8.1"

ms_function = jit


def __getattr__(name: str) -> Any:
    if name == "nn":
        importlib.import_module(f"{__name__}.nn")
    raise AttributeError(f"opwire.mindspore has no {name!r}; see docs/mindspore.md")
