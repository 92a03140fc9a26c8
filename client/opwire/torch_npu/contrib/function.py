"""The vendor's wrappers, which give some of its operators other defaults."""

from types import SimpleNamespace

from opwire.array_api.catalog import api
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.layers import dropout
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


def _dropout_with_byte_mask(
    input1: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if inplace:
        raise ValueError("inplace is True; expected False, as on Ascend")
    return dropout.dropout_with_byte_mask(input1, p, training)


npu_functional = SimpleNamespace(dropout_with_byte_mask=_dropout_with_byte_mask)
