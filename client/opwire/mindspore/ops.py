"""`mindspore.ops`: the functions of release 1.8, and the most used of its classes."""

import sys
from typing import Any

from opwire.mindspore.classes import CLASSES
from opwire.mindspore.classes import Primitive as Primitive
from opwire.mindspore.differential import *  # noqa: F403
from opwire.mindspore.functions.registry import OPERATORS
from opwire.mindspore.scalars import HELPERS
from opwire.mindspore.sparse import csr_to_coo as csr_to_coo
from opwire.mindspore.sparse import dense_to_sparse_coo as dense_to_sparse_coo
from opwire.mindspore.sparse import dense_to_sparse_csr as dense_to_sparse_csr
from opwire.mindspore.tensors import lifted

globals().update(
    {name: lifted(function) for name, function in OPERATORS.items() if name not in globals()},
    **HELPERS,
    **CLASSES,
)
# MindSpore offers the same names in these two submodules.
functional = operations = sys.modules[__name__]
sys.modules[f"{__name__}.functional"] = sys.modules[f"{__name__}.operations"] = functional


def __getattr__(name: str) -> Any:
    raise AttributeError(f"opwire's mindspore.ops has no {name!r}; see docs/mindspore.md")
