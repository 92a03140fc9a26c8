"""The custom operators of Ascend's `torch_npu`, with its names and signatures, on any device."""

from opwire.torch_npu import atb as atb
from opwire.torch_npu import contrib as contrib
from opwire.torch_npu import methods as _methods
from opwire.torch_npu.atb.attention import *
from opwire.torch_npu.atb.layers import *
from opwire.torch_npu.attention.caches import *
from opwire.torch_npu.attention.encoder import *
from opwire.torch_npu.attention.flash import *
from opwire.torch_npu.attention.indexer_training import *
from opwire.torch_npu.attention.inference import *
from opwire.torch_npu.attention.latent import *
from opwire.torch_npu.attention.linear import *
from opwire.torch_npu.attention.merging import *
from opwire.torch_npu.attention.native_sparse.compressing import *
from opwire.torch_npu.attention.native_sparse.ranking import *
from opwire.torch_npu.attention.native_sparse.selected import *
from opwire.torch_npu.attention.sparse import *
from opwire.torch_npu.attention.training import *
from opwire.torch_npu.attention.workspaces import *
from opwire.torch_npu.experts.balancing import *
from opwire.torch_npu.experts.gating import *
from opwire.torch_npu.experts.permuting import *
from opwire.torch_npu.experts.routing import *
from opwire.torch_npu.layers.activations import *
from opwire.torch_npu.layers.causal_convolution import *
from opwire.torch_npu.layers.drawing import *
from opwire.torch_npu.layers.dropout import *
from opwire.torch_npu.layers.hyper_connections import *
from opwire.torch_npu.layers.losses import *
from opwire.torch_npu.layers.mixing import *
from opwire.torch_npu.layers.normalization import *
from opwire.torch_npu.layers.recurrent import *
from opwire.torch_npu.layers.rotary import *
from opwire.torch_npu.layers.sampling import *
from opwire.torch_npu.layers.softmax import *
from opwire.torch_npu.layers.statistics import *
from opwire.torch_npu.layers.vocabulary import *
from opwire.torch_npu.optimizers import *
from opwire.torch_npu.products.collective import *
from opwire.torch_npu.products.feed_forward import *
from opwire.torch_npu.products.grouped import *
from opwire.torch_npu.products.matmul import *
from opwire.torch_npu.products.quantized import *
from opwire.torch_npu.quantization.delayed import *
from opwire.torch_npu.quantization.dynamic import *
from opwire.torch_npu.quantization.fused import *
from opwire.torch_npu.quantization.search import *
from opwire.torch_npu.quantization.static import *
from opwire.torch_npu.quantization.transformed import *
from opwire.torch_npu.tensors.bits import *
from opwire.torch_npu.tensors.float_status import *
from opwire.torch_npu.tensors.formats import *
from opwire.torch_npu.tensors.selection import *
from opwire.torch_npu.tensors.shapes import *
from opwire.torch_npu.type_codes import *
from opwire.torch_npu.vision.assignment import *
from opwire.torch_npu.vision.box_coders import *
from opwire.torch_npu.vision.convolution import *
from opwire.torch_npu.vision.deformable import *
from opwire.torch_npu.vision.iou import *
from opwire.torch_npu.vision.nms import *
from opwire.torch_npu.vision.regions import *
from opwire.torch_npu.vision.rotated import *

# Programs compare this with PyTorch's, whose releases the vendor's follow.
__version__ = "2.13.0"

_methods.add_methods()
