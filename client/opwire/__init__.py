"""Tensors that live on a server and feel local. This namespace is the Array API's."""

from opwire import fft as fft
from opwire import linalg as linalg
from opwire import nn as nn
from opwire import optim as optim
from opwire import random as random
from opwire.array_api import *
from opwire.array_api.functions.inspection import (
    __array_namespace_info__ as __array_namespace_info__,
)
from opwire.files import *
from opwire.runtime.context import Context as Context
from opwire.runtime.current import connect as connect
from opwire.runtime.current import current_context as current_context
from opwire.runtime.current import memory_stats as memory_stats
from opwire.runtime.current import synchronize as synchronize
from opwire.runtime.current import synchronize_async as synchronize_async
from opwire.runtime.profiling import profile as profile
from opwire.runtime.streams import Event as Event
from opwire.runtime.streams import Stream as Stream
from opwire.runtime.streams import current_stream as current_stream
from opwire.transforms import *
from opwire.wire.errors import *

__version__ = "0.1.0"
__array_api_version__ = "2025.12"
