"""The custom operators of Ascend's `torch_npu`, with its names and signatures, on any device."""

from opwire.torch_npu import contrib as contrib
from opwire.torch_npu import methods as _methods
from opwire.torch_npu.activations import *
from opwire.torch_npu.assignment import *
from opwire.torch_npu.attention import *
from opwire.torch_npu.bits import *
from opwire.torch_npu.box_coders import *
from opwire.torch_npu.convolution import *
from opwire.torch_npu.deformable import *
from opwire.torch_npu.dropout import *
from opwire.torch_npu.float_status import *
from opwire.torch_npu.formats import *
from opwire.torch_npu.iou import *
from opwire.torch_npu.nms import *
from opwire.torch_npu.normalization import *
from opwire.torch_npu.optimizers import *
from opwire.torch_npu.products import *
from opwire.torch_npu.quantization import *
from opwire.torch_npu.recurrent import *
from opwire.torch_npu.regions import *
from opwire.torch_npu.rotated import *
from opwire.torch_npu.selection import *
from opwire.torch_npu.shapes import *

# Programs compare this with PyTorch's, whose releases the vendor's follow.
__version__ = "2.13.0"

_methods.add_methods()
