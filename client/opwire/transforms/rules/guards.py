from opwire import prims
from opwire.transforms.rules.families import along_axes, piecewise_constant

along_axes(prims.checked_ids)
along_axes(prims.frozen)
piecewise_constant(prims.frozen)
