"""The entries of the table of operators, by family."""

from opwire.aclnn.ops import activations as activations
from opwire.aclnn.ops import attention as attention
from opwire.aclnn.ops import elementwise as elementwise
from opwire.aclnn.ops import indexing as indexing
from opwire.aclnn.ops import movement as movement
from opwire.aclnn.ops import normalization as normalization
from opwire.aclnn.ops import products as products
from opwire.aclnn.ops import reductions as reductions
from opwire.aclnn.ops import windows as windows
