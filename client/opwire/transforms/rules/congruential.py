from opwire import prims
from opwire.transforms.rules.families import along_axes, no_derivative

along_axes(prims.congruential_walk)
no_derivative(prims.congruential_walk, "it makes random numbers")
