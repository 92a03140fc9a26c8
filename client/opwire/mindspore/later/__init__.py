"""What later releases add to the functions of 1.8, or change. These too take opwire's tensors."""

from opwire.mindspore.functions.registry import LATER, OPERATORS
from opwire.mindspore.later import arithmetic as arithmetic
from opwire.mindspore.later import arrays as arrays
from opwire.mindspore.later import layers as layers
from opwire.mindspore.later.differences import OPS_DIFFERENCES

# All that `mindspore.ops` offers on tensors.
FUNCTIONS = {**OPERATORS, **LATER, **OPS_DIFFERENCES}
