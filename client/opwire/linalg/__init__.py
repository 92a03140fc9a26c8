"""Linear algebra on stacks of matrices, which are the last two axes."""

from opwire.array_api import matmul as matmul
from opwire.array_api import matrix_transpose as matrix_transpose
from opwire.array_api import tensordot as tensordot
from opwire.array_api import vecdot as vecdot
from opwire.linalg.factorizations import *
from opwire.linalg.norms import *
from opwire.linalg.products import *
from opwire.linalg.solving import *
from opwire.wire.errors import LinAlgError as LinAlgError
