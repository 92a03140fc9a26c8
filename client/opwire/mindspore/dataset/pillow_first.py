"""Where `vision.py_transforms`, of MindSpore 1, has other defaults than `vision`."""

from dataclasses import dataclass

from opwire.mindspore.dataset import images


@dataclass
class Decode(images.Decode):
    to_pil: bool = True


@dataclass
class Normalize(images.Normalize):
    is_hwc: bool = False
