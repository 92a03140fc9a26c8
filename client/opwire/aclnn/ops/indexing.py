"""Operators that read or write the elements that indices name."""

import numpy as np

import opwire.array_api as xp
from opwire import nn
from opwire.aclnn.descriptors import Number
from opwire.aclnn.ops.operands import converted, with_axis
from opwire.aclnn.table import InOut, Other, Out, operator
from opwire.array_api.conversion import constant
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_dtype, require_rank, require_shape
from opwire.prims.layout import Shape


def _indices(index: Tensor) -> Tensor:
    require_dtype("index", index.layout.spec, frozenset({dtypes.int32, dtypes.int64}))
    return index


def _index_list(index: Tensor) -> Tensor:
    require_rank("index", index.layout.spec, 0, 1)
    return _indices(index).reshape(index.size)


@operator("gather_v2")
def GatherV2(self: Tensor, dim: int, index: Other, out: Out) -> Tensor:
    """The slices along `dim` that `index` names. Its axes take the place of `dim`."""
    x, axis = with_axis(self, dim)
    return xp.take(x, _indices(index), axis)


@operator("index_select")
def IndexSelect(self: Tensor, dim: int, index: Other, out: Out) -> Tensor:
    """The slices along `dim` that a list of indices names."""
    x, axis = with_axis(self, dim)
    picked = xp.take(x, _index_list(index), axis)
    return picked if self.ndim else picked.reshape(())


@operator("embedding")
def Embedding(weight: Tensor, indices: Other, out: Out) -> Tensor:
    """The rows of `weight` that the indices name."""
    return nn.embedding(_indices(indices), weight)


@operator("index_copy", in_place=True)
def IndexCopy(selfRef: Tensor, dim: int, index: Other, source: Tensor, outRef: Out) -> Tensor:
    """selfRef, with the slices of `source` at the places along `dim` that `index` names."""
    (x, axis), places = with_axis(selfRef, dim), _index_list(index)
    source = source if source.ndim else source[None]
    require_dtype("source", source.layout.spec, frozenset({x.dtype}))
    shape = (*x.shape[:axis], places.size, *x.shape[axis + 1 :])
    require_shape("source", source.layout.spec, shape)
    return xp.scatter(x, places, source, axis).reshape(selfRef.shape)


@operator("index_fill_tensor", in_place=True)
def IndexFillTensor(self: Tensor, dim: int, index: Shape, value: Number, out: Out) -> Tensor:
    """self, with `value` in the slices along `dim` that `index` names."""
    x, axis = with_axis(self, dim)
    extent = x.shape[axis]
    if any(not -extent <= place < extent for place in index):
        raise ValueError(f"index is {list(index)}; expected places in an axis of {extent}")
    places = constant(np.array(index, np.int64), None)
    return xp.scatter(x, places, converted(value, x.dtype), axis).reshape(self.shape)


@operator("masked_fill_scalar")
def InplaceMaskedFillScalar(selfRef: InOut, mask: Other, value: Number) -> Tensor:
    """selfRef, with `value` where the mask is true."""
    require_dtype("mask", mask.layout.spec, dtypes.BOOLEAN)
    require_broadcasts_to("mask", mask.layout.spec, selfRef.shape)
    return xp.where(mask, converted(value, selfRef.dtype), selfRef)
