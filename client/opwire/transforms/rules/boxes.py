from opwire import prims
from opwire.transforms.rules.families import along_axes, no_derivative

along_axes(prims.box_overlap)
along_axes(prims.nms)
no_derivative(prims.box_overlap, "it serves to match boxes; use an IoU loss to train them")
