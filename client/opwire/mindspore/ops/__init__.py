"""`mindspore.ops`: the functions of release 1.8, and the most used of its classes."""

from typing import Any

from opwire.mindspore.differential import *
from opwire.mindspore.functions.registry import OPERATORS
from opwire.mindspore.ops.classes import CLASSES
from opwire.mindspore.ops.classes import Primitive as Primitive
from opwire.mindspore.ops.scalars import HELPERS
from opwire.mindspore.paths import below
from opwire.mindspore.sparse import csr_to_coo as csr_to_coo
from opwire.mindspore.sparse import dense_to_sparse_coo as dense_to_sparse_coo
from opwire.mindspore.sparse import dense_to_sparse_csr as dense_to_sparse_csr
from opwire.mindspore.tensors import lifted

globals().update(
    {name: lifted(function) for name, function in OPERATORS.items() if name not in globals()},
    **HELPERS,
    **CLASSES,
)


def __getattr__(name: str) -> Any:
    return below("ops", name)
