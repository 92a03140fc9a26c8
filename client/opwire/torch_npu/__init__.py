"""The custom operators of Ascend's `torch_npu`, with its names and signatures, on any device."""

from opwire.torch_npu import contrib as contrib
from opwire.torch_npu import methods as _methods
from opwire.torch_npu.layers.activations import *
from opwire.torch_npu.vision.assignment import *
from opwire.torch_npu.attention.training import *
from opwire.torch_npu.tensors.bits import *
from opwire.torch_npu.vision.box_coders import *
from opwire.torch_npu.vision.convolution import *
from opwire.torch_npu.vision.deformable import *
from opwire.torch_npu.layers.dropout import *
from opwire.torch_npu.tensors.float_status import *
from opwire.torch_npu.tensors.formats import *
from opwire.torch_npu.vision.iou import *
from opwire.torch_npu.vision.nms import *
from opwire.torch_npu.layers.normalization import *
from opwire.torch_npu.optimizers import *
from opwire.torch_npu.products.matmul import *
from opwire.torch_npu.quantization.search import *
from opwire.torch_npu.layers.recurrent import *
from opwire.torch_npu.vision.regions import *
from opwire.torch_npu.vision.rotated import *
from opwire.torch_npu.tensors.selection import *
from opwire.torch_npu.tensors.shapes import *

# Programs compare this with PyTorch's, whose releases the vendor's follow.
__version__ = "2.13.0"

_methods.add_methods()
