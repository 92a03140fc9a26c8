"""The IoU losses, with the defaults under which the vendor differentiates them."""

from opwire.array_api.catalog import api
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.vision import iou


@api("torch_npu.contrib.function")
def npu_ciou(
    boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0
) -> Tensor:
    """The complete IoU of paired (4, N) boxes given by centre and size, as (1, N)."""
    return iou.npu_ciou(boxes1, boxes2, trans, is_cross, mode)


@api("torch_npu.contrib.function")
def npu_diou(
    boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0
) -> Tensor:
    """The distance IoU of paired (4, N) boxes given by centre and size, as (1, N)."""
    return iou.npu_diou(boxes1, boxes2, trans, is_cross, mode)
