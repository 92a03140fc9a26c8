"""`mindspore.ops`: the functions of releases 1.8 and 2, and the most used of their classes."""

import inspect
from typing import Any

from opwire.mindspore import release as _release
from opwire.mindspore.communication import ReduceOp as ReduceOp
from opwire.mindspore.composites import *
from opwire.mindspore.differential import *
from opwire.mindspore.later import FUNCTIONS
from opwire.mindspore.later.differences import OPS_DIFFERENCES
from opwire.mindspore.ops import box_classes as box_classes
from opwire.mindspore.ops import classes as classes
from opwire.mindspore.ops import layer_classes as layer_classes
from opwire.mindspore.ops import update_classes as update_classes
from opwire.mindspore.ops.primitive import CLASSES
from opwire.mindspore.ops.primitive import Primitive as Primitive
from opwire.mindspore.ops.primitive import PrimitiveWithCheck as PrimitiveWithCheck
from opwire.mindspore.ops.primitive import PrimitiveWithInfer as PrimitiveWithInfer
from opwire.mindspore.ops.primitive import constexpr as constexpr
from opwire.mindspore.ops.primitive import prim_attr_register as prim_attr_register
from opwire.mindspore.ops.scalars import HELPERS, LATER_HELPERS
from opwire.mindspore.paths import below
from opwire.mindspore.sparse import csr_to_coo as csr_to_coo
from opwire.mindspore.sparse import dense_to_sparse_coo as dense_to_sparse_coo
from opwire.mindspore.sparse import dense_to_sparse_csr as dense_to_sparse_csr
from opwire.mindspore.tensors import lifted_as
from opwire.mindspore.unavailable import REFUSED

globals().update(
    {name: lifted_as(name, f) for name, f in FUNCTIONS.items() if name not in globals()},
    **HELPERS,
    **LATER_HELPERS,
    **CLASSES,
)


def _show_signatures() -> None:
    """Libraries read these to learn which release they have."""
    for name, function in OPS_DIFFERENCES.items():
        in_force = vars(function)["releases"][not _release.is_old()]
        globals()[name].__signature__ = inspect.signature(in_force)


_release.WATCHERS.append(_show_signatures)


def __getattr__(name: str) -> Any:
    return REFUSED[name] if name in REFUSED else below("ops", name)
