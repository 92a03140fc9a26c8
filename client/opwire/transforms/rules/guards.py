from opwire import prims
from opwire.transforms.rules.families import along_axes, piecewise_constant, piecewise_linear

along_axes(prims.checked_ids)
along_axes(prims.checked_probabilities)
along_axes(prims.frozen)
piecewise_constant(prims.frozen)
piecewise_linear(prims.checked_probabilities)(lambda tangents, x, *, out: tangents[0])
