"""`compile`, and under it `record`, which takes and gives flat lists of tensors."""

from opwire.transforms.compiling.function import compile as compile
from opwire.transforms.compiling.program import Program as Program
from opwire.transforms.compiling.program import can_replay as can_replay
from opwire.transforms.compiling.program import record as record
