"""Summing each window of keys or values into one."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

import opwire.array_api as xp
from opwire.array_api.arguments import at_least
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.attention.layouts import Lengths
from opwire.torch_npu.attention.native_sparse.operands import Pages
from opwire.torch_npu.attention.pages import write_tokens
from opwire.torch_npu.gradients import pulled_back
from opwire.torch_npu.groups import ENDS, host_ends
from opwire.torch_npu.operands import indices_of, of_kind, shaped, target, wide_as
from opwire.torch_npu.signatures import operator

__all__ = ["npu_nsa_compress", "npu_nsa_compress_grad", "npu_nsa_compress_infer"]


def _compressed(windows: Tensor, weight: Tensor) -> Tensor:
    weight = wide_as(windows, "weight", weight, *windows.shape[1:3])
    return cast(xp.sum(wide(windows) * weight[..., None], 1), windows.dtype)


def _by_strides(x: Tensor, weight: Tensor, firsts: np.ndarray, stride: int) -> Tensor:
    """For windows of whole strides. Each stride is read once, in place, for all that hold it."""
    (tokens, heads, depth), parts = x.shape, len(weight) // stride
    strides = xp.swapaxes(wide(x).reshape(tokens // stride, stride, heads, depth), 1, 2)
    sums = weight.reshape(parts, stride, heads).transpose(2, 0, 1) @ strides
    places = xp.arange(parts, device=x.device)[:, None]
    held = xp.swapaxes(sums, 1, 2)[xp.asarray(firsts, device=x.device) + places, places]
    return cast(xp.sum(held, 0), x.dtype)


@operator()
def npu_nsa_compress(
    input: Tensor,
    weight: Tensor,
    compress_block_size: int,
    compress_stride: int,
    *,
    actual_seq_len: Sequence[int] | None = None,
) -> Tensor:
    """The sum of each whole window of (T, N, D) tokens, by a (window, N) weight.

    `actual_seq_len` has the sequences' ends, and no window crosses one.
    """
    x = shaped("input", input, "T", "N", "D")
    size = at_least(1, "compress_block_size", compress_block_size)
    stride = at_least(1, "compress_stride", compress_stride)
    ends = host_ends("actual_seq_len", actual_seq_len, ENDS, len(x))
    starts = np.concatenate(
        [np.arange(start, end - size + 1, stride) for start, end in pairwise([0, *ends])]
    )
    if starts.size and not size % stride and not (starts % stride).any():
        weight = wide_as(x, "weight", weight, size, x.shape[1])
        return _by_strides(x[: int(starts[-1]) + size], weight, starts // stride, stride)
    rows = xp.asarray(starts, device=x.device)[:, None]
    return _compressed(xp.take(x, rows + xp.arange(size, device=x.device), 0), weight)


@operator()
def npu_nsa_compress_grad(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    compress_block_size: int,
    compress_stride: int,
    *,
    actual_seq_len: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `npu_nsa_compress` in the input and the weight."""
    x, weight = of_kind("input", input), of_kind("weight", weight)

    def compressed(x: Tensor, weight: Tensor) -> Tensor:
        return npu_nsa_compress(
            wide(x), weight, compress_block_size, compress_stride, actual_seq_len=actual_seq_len
        )

    return tuple(pulled_back(compressed, "grad", grad, x, weight))


@operator(writes="cache")
def npu_nsa_compress_infer(
    input: Tensor,
    weight: Tensor,
    slot_mapping: Tensor,
    compress_block_size: int,
    compress_stride: int,
    page_block_size: int,
    *,
    block_table: Tensor | None = None,
    actual_seq_len: Lengths = None,
    cache: Tensor,
) -> Tensor:
    """For each sample whose last token ends a window, write its sum to a slot of `cache`.

    `input` is a paged cache of shape (blocks, `page_block_size`, N, D). The lengths are not ends.
    """
    x = shaped("input", input, "blocks", page_block_size, "N", "D")
    slots = indices_of("slot_mapping", slot_mapping, "B", beside=x)
    pages = Pages.of(block_table, page_block_size, ("actual_seq_len", actual_seq_len), slots)
    size = at_least(1, "compress_block_size", compress_block_size)
    starts = pages.lengths.values - size
    is_due = (starts >= 0) & (starts % at_least(1, "compress_stride", compress_stride) == 0)
    places = starts[:, None] + xp.arange(size, device=x.device)
    sums = _compressed(x[pages.located(x, places, is_due[:, None])], weight)
    slots = xp.where(is_due, slots, -1)
    write_tokens(("slot_mapping", slots), False, cache=(target("cache", cache)[:, None], sums))
    return cache
