"""`Tensor`, and the functions of the `opwire` namespace."""

import types as _types
import typing as _typing

from opwire.array_api import dispatch as dispatch
from opwire.array_api import indexing as indexing
from opwire.array_api import numpy_interop as numpy_interop
from opwire.array_api import printing as printing
from opwire.array_api import views as views
from opwire.array_api import writes as writes
from opwire.array_api.conversion import *
from opwire.array_api.dlpack import *
from opwire.array_api.functions.creation import *
from opwire.array_api.functions.data_types import *
from opwire.array_api.functions.dtype_queries import *
from opwire.array_api.functions.elementwise import *
from opwire.array_api.functions.gathering import *
from opwire.array_api.functions.joining import *
from opwire.array_api.functions.numpy_names import *
from opwire.array_api.functions.padding import *
from opwire.array_api.functions.products import *
from opwire.array_api.functions.rearranging import *
from opwire.array_api.functions.reductions import *
from opwire.array_api.functions.scans import *
from opwire.array_api.functions.sets import *
from opwire.array_api.functions.sorting import *
from opwire.array_api.functions.statistics import *
from opwire.array_api.indexing import *
from opwire.array_api.tensor import Tensor as Tensor
from opwire.array_api.views import *

if not _typing.TYPE_CHECKING:
    __all__ = [
        name
        for name, value in list(globals().items())
        if not name.startswith("_") and not isinstance(value, _types.ModuleType)
    ]
