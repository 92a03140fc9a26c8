"""The primitives: every operator that a server runs, each defined once by its shape rule."""

from opwire.prims.activations import *
from opwire.prims.attention import *
from opwire.prims.boxes import *
from opwire.prims.elementwise import *
from opwire.prims.fft import *
from opwire.prims.indexing import *
from opwire.prims.linalg import *
from opwire.prims.memory import *
from opwire.prims.normalization import *
from opwire.prims.optimizers import *
from opwire.prims.products import *
from opwire.prims.quantized import *
from opwire.prims.random import *
from opwire.prims.recurrent import *
from opwire.prims.reduction import *
from opwire.prims.regions import *
from opwire.prims.resampling import *
from opwire.prims.sorting import *
from opwire.prims.special import *
from opwire.prims.window import *
