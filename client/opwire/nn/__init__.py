"""Network layers as plain functions, with the names and arguments of `torch.nn.functional`."""

from opwire.nn import init as init
from opwire.nn.activations import *
from opwire.nn.attention import *
from opwire.nn.convolution import *
from opwire.nn.embeddings import *
from opwire.nn.losses import *
from opwire.nn.normalization import *
from opwire.nn.paged import *
from opwire.nn.patches import *
from opwire.nn.pooling import *
from opwire.nn.quantized import *
from opwire.nn.regularization import *
from opwire.nn.resizing import *
