"""Random numbers, drawn in the engine. The same seed gives the same values on every route."""

from opwire.random.distributions import *
from opwire.random.generator import Generator as Generator
from opwire.random.generator import default_rng as default_rng
from opwire.random.keys import get_state as get_state
from opwire.random.keys import seed as seed
from opwire.random.keys import set_state as set_state
from opwire.random.selection import *
