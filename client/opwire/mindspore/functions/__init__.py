"""MindSpore's tensor functions, written on opwire's tensors and dtypes. Servers offer these."""

from opwire.mindspore.functions import arrays as arrays
from opwire.mindspore.functions import bands as bands
from opwire.mindspore.functions import building as building
from opwire.mindspore.functions import elementwise as elementwise
from opwire.mindspore.functions import layers as layers
from opwire.mindspore.functions import losses as losses
from opwire.mindspore.functions import products as products
from opwire.mindspore.functions import random as random
from opwire.mindspore.functions import reductions as reductions
from opwire.mindspore.functions import sampling as sampling
from opwire.mindspore.functions import scattering as scattering
from opwire.mindspore.functions import sparse as sparse
