"""The operators of Huawei's KDNN, which has oneDNN's conventions, on any device."""

from opwire.kdnn import ext as ext
from opwire.kdnn.convolutions import *
from opwire.kdnn.elementwise import *
from opwire.kdnn.movement import *
from opwire.kdnn.neighbourhoods import *
from opwire.kdnn.normalization import *
from opwire.kdnn.products import *
from opwire.kdnn.recurrent import *
from opwire.kdnn.reductions import *
