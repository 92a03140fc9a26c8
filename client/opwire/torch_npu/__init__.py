"""The custom operators of Ascend's `torch_npu`, with its names and signatures, on any device."""

from opwire.torch_npu import contrib as contrib
from opwire.torch_npu.assignment import *
from opwire.torch_npu.box_coders import *
from opwire.torch_npu.deformable import *
from opwire.torch_npu.iou import *
from opwire.torch_npu.nms import *
from opwire.torch_npu.optimizers import *
from opwire.torch_npu.recurrent import *
from opwire.torch_npu.regions import *
from opwire.torch_npu.rotated import *
