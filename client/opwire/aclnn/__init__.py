"""Ascend's aclnn operators and the runtime calls around them, on any opwire device."""

from opwire.aclnn import rt as rt
from opwire.aclnn import util as util
from opwire.aclnn.constants import *
from opwire.aclnn.descriptors import *
from opwire.aclnn.executors import *
from opwire.aclnn.lifetime import *
from opwire.aclnn.operators import *
from opwire.aclnn.status import aclGetRecentErrMsg as aclGetRecentErrMsg
from opwire.aclnn.two_phase import *
