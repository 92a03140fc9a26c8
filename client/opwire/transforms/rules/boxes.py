from opwire import prims
from opwire.transforms.rules.families import along_axes

along_axes(prims.box_overlap)
along_axes(prims.nms)
