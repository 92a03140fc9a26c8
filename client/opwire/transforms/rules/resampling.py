from opwire import prims
from opwire.transforms.rules.families import image_transposes

image_transposes(prims.resample, prims.resample_transpose)
