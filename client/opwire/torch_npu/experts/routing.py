"""Sorting tokens by expert, as inference does it, and summing the experts' results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, integer
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.quantized import reinterpreted
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.groups import ENDS, SIZES, Groups
from opwire.torch_npu.operands import (
    among,
    as_rows,
    indices_of,
    integer_list,
    nothing,
    of_kind,
    shaped,
    wide_as,
    zero_or_one,
)
from opwire.torch_npu.quantization.formats import chosen, dynamically, quantized
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import INT4, dtype_argument

__all__ = [
    "npu_moe_compute_expert_tokens",
    "npu_moe_finalize_routing",
    "npu_moe_init_routing",
    "npu_moe_init_routing_quant",
    "npu_moe_init_routing_v2",
    "npu_moe_re_routing",
]

_TOKENS = dtypes.REAL | dtypes.FLOAT8
_PAST_ALL = 2**31 - 1
_INT4_MODE = 13


def inverse(order: Tensor) -> Tensor:
    """Where a permutation puts each element, as int32."""
    places = xp.arange(order.size, dtype=dtypes.int32, device=order.device)
    return xp.scatter(xp.broadcast_to(scalar(0, dtypes.int32), places.shape), order, places)


def weighted_rows(x: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """For (T, k) `places`, the weighted sum of each token's rows of `x`, unrounded.

    A negative place adds nothing.
    """
    dtype = dtypes.accumulator(x.dtype)
    weights = scalar(1, dtype) if weights is None else cast(weights, dtype)
    places = cast(places, dtypes.int64)
    return bind(prims.embedding_bag, x, xp.broadcast_to(weights, places.shape), places)


def from_the_front(places: Tensor, x: Tensor) -> Tensor:
    """Checked indices of rows of `x`, of which none counts from the end."""
    return xp.take(xp.arange(len(x), device=x.device), places)


@operator()
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens sorted by expert, where each row of `row_idx` went, and the sorted experts.

    Only the rows for `active_num` tokens are given, or all if it is 0.
    """
    x = shaped("x", x, "T", "H", kinds=_TOKENS)
    experts = indices_of("expert_idx", expert_idx, len(x), "k", beside=x)
    order = xp.argsort(experts.reshape(experts.size))
    sources = xp.take(indices_of("row_idx", row_idx, *experts.shape, beside=x), order)
    kept = (at_least(0, "active_num", active_num) or len(x)) * experts.shape[1]
    return (
        xp.take(x, sources[:kept] % max(len(x), 1), 0),
        inverse(sources),
        cast(xp.take(experts, order), dtypes.int32),
    )


@operator()
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """Where each expert's run of the sorted rows ends."""
    experts = shaped(
        "sorted_expert_for_source_row", sorted_expert_for_source_row, "n", kinds=dtypes.INTEGRAL
    )
    numbers = xp.arange(
        at_least(1, "num_expert", num_expert), dtype=experts.dtype, device=experts.device
    )
    return cast(xp.searchsorted(experts, numbers, side="right"), dtypes.int32)


class _Routes(NamedTuple):
    """Where the (token, choice) pairs go."""

    # For each row of the result: its pair, its expert from 0, and whether it is used.
    pairs: Tensor
    experts: Tensor
    used: Tensor | None
    # For each pair: its row, or -1.
    places: Tensor
    # For each expert: how many pairs chose it.
    counts: Tensor


def _routes(experts: Tensor, start: int, stop: int, active: int, capacity: int | None) -> _Routes:
    wanted = (
        xp.where(experts < start, _PAST_ALL, experts - start)
        if start
        else xp.where(experts < 0, _PAST_ALL, experts)
    )
    order = xp.argsort(wanted)
    rising, places, count = xp.take(wanted, order), inverse(order), stop - start
    bounds = xp.searchsorted(
        rising, xp.arange((count if stop < _PAST_ALL else 0) + 1, device=experts.device)
    )
    counts, is_routed = xp.diff(bounds), wanted < count
    if capacity is None:
        kept = slice(active if active > 0 else None)
        return _Routes(
            order[kept],
            xp.minimum(rising[kept], count - 1),
            None,
            xp.where(is_routed, places, -1),
            counts,
        )
    seats = xp.arange(capacity, device=experts.device)
    pairs = xp.take(order, xp.minimum(bounds[:-1, None] + seats, order.size - 1)).reshape(
        count * capacity
    )
    seat = places - xp.take(bounds, xp.minimum(wanted, count))
    places = cast(
        xp.where(is_routed & (seat < capacity), wanted * capacity + seat, -1), dtypes.int32
    )
    owners = xp.arange(pairs.size, device=experts.device) // capacity
    return _Routes(pairs, owners, (seats < counts[:, None]).reshape(pairs.size, 1), places, counts)


def _routed(
    x: Tensor,
    routes: _Routes,
    choices: int,
    scale: Tensor | None,
    offset: Tensor | None,
    quant_mode: int,
) -> tuple[Tensor, Tensor]:
    """The rows of the result, and their scales."""
    tokens, scales = routes.pairs // max(choices, 1), None
    dtype = INT4 if quant_mode == _INT4_MODE else dtypes.int8
    if offset is not None and quant_mode != 0:
        raise ValueError("offset is for quant_mode 0; expected None")
    if quant_mode == -1:
        scales = None if scale is None else shaped("scale", scale, len(x), beside=x)
    elif quant_mode == 0:
        if scale is None or offset is None:
            raise ValueError("quant_mode is 0; expected a scale and an offset")
        y = wide(of_kind("x", x))
        x = quantized(
            y * wide_as(y, "scale", scale, 1) + wide_as(y, "offset", offset, 1), dtypes.int8
        )
    elif scale is None or not len(x):
        x, scales = dynamically(of_kind("x", x), dtype)
    else:
        smoothing = wide_as(of_kind("x", x), "scale", scale, "E", x.shape[1])
        smoothing = smoothing if len(smoothing) == 1 else xp.take(smoothing, routes.experts, 0)
        x, scales = dynamically(wide(xp.take(x, tokens, 0)) * smoothing, dtype)
        tokens = xp.arange(tokens.size, device=x.device)
    rows = xp.take(reinterpreted(x, dtypes.uint8) if dtype is INT4 else x, tokens, 0)
    scales = (
        nothing(x, shape=tokens.shape)
        if scales is None
        else cast(xp.take(scales, tokens), dtypes.float32)
    )
    if routes.used is None:
        return rows, scales
    return chosen(routes.used, rows, 0), xp.where(routes.used[:, 0], scales, 0)


def _numbered(counts: Tensor, start: int, length: int) -> Tensor:
    """Rows of an expert and its count, for those that have tokens, and then zeros."""
    order = xp.argsort(counts == 0)
    counts = xp.take(counts, order)
    return xp.pad(
        xp.stack([xp.where(counts == 0, 0, order + start), counts], 1),
        [(0, length - counts.size), (0, 0)],
    )


@operator()
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
    x_dtype: Any = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tokens sorted by expert, an index of the rows, each expert's count, and the rows' scales.

    Index type 0 has each (token, choice)'s row, or -1, and type 1 each row's (token, choice).
    Counts are ends (type 0), sizes (1), or pairs of an expert and its size (2). They are given
    whatever the flag says. `drop_pad_mode` 1 gives each expert `expert_capacity` rows. `quant_mode`
    0 quantises by `scale` and `offset`, and 1 row by row, after smoothing by the expert's `scale`.
    Mode 13 is mode 1 in int4, with two numbers in each uint8.
    """
    x = shaped("x", x, "T", "H", kinds=_TOKENS)
    experts = indices_of("expert_idx", expert_idx, len(x), "k", beside=x)
    total = integer("expert_num", expert_num)
    padded, count_type = (
        zero_or_one("drop_pad_mode", drop_pad_mode),
        among("expert_tokens_num_type", expert_tokens_num_type, 0, 1, 2),
    )
    start, stop = integer_list(
        "active_expert_range",
        active_expert_range or (0, total if total > 0 else _PAST_ALL),
        2,
        least=0,
    )
    if (
        start >= stop
        or 0 < total < stop
        or (stop == _PAST_ALL and (padded or expert_tokens_num_flag))
    ):
        raise ValueError(
            f"expert_num is {total} and active_expert_range is {active_expert_range}; "
            "expected a count of experts, and a range within it"
        )
    capacity = at_least(1, "expert_capacity", expert_capacity) if padded else None
    routes = _routes(
        experts.reshape(experts.size), start, stop, integer("active_num", active_num), capacity
    )
    mode = among("quant_mode", quant_mode, -1, 0, 1, _INT4_MODE)
    dtype_argument("x_dtype", x_dtype, INT4)
    if x_dtype is not None and mode != _INT4_MODE:
        raise ValueError(f"x_dtype is int4; expected None, or quant_mode={_INT4_MODE}")
    rows, scales = _routed(x, routes, experts.shape[1], scale, offset, mode)
    index = routes.places
    if among("row_idx_type", row_idx_type, *range(2 - padded)):
        index = cast(
            xp.pad(routes.pairs, (0, experts.size - routes.pairs.size), constant_values=-1),
            dtypes.int32,
        )
    counts = routes.counts
    counts = (
        xp.cumulative_sum(counts)
        if count_type == ENDS
        else counts
        if count_type == SIZES
        else _numbered(counts, start, max(total, counts.size))
    )
    return (
        rows.reshape(stop - start, capacity, rows.shape[1]) if padded else rows,
        index,
        counts,
        scales,
    )


@operator()
def npu_moe_init_routing_quant(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = 1024,
    expert_capacity: int = 0,
    expert_num: int = 256,
    drop_pad_mode: int = 0,
    expert_tokens_num_mode: int = 0,
    expert_tokens_before_capacity_flag: bool = False,
    quant_mode: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`npu_moe_init_routing_v2`, quantised: rows, index, counts, counts before dropping, scales.

    The counts are ends in mode 1 and sizes in mode 2. Those that are not asked for are empty.
    """
    rows, index, counts, scales = npu_moe_init_routing_v2(
        x,
        expert_idx,
        scale=scale,
        offset=offset,
        active_num=active_num,
        expert_capacity=expert_capacity,
        expert_num=at_least(1, "expert_num", expert_num),
        drop_pad_mode=drop_pad_mode,
        expert_tokens_num_type=SIZES,
        quant_mode=among("quant_mode", quant_mode, 0, 1),
    )
    mode, counts, unwanted = (
        among("expert_tokens_num_mode", expert_tokens_num_mode, 0, 1, 2),
        cast(counts, dtypes.int32),
        nothing(rows, dtypes.int32),
    )
    listed = (unwanted, xp.cumulative_sum(counts, dtype=dtypes.int32), counts)[mode]
    return rows, index, listed, counts if expert_tokens_before_capacity_flag else unwanted, scales


@operator(nullable="drop_pad_mode k", spelled={"expert_for_source_row": "export_for_source_row"})
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int = 0,
    k: int = 1,
) -> Tensor:
    """skip1 + skip2 + the sum over each token's experts of scales · (its row + the expert's bias).

    The index lists all first choices and then all second ones, or in modes 2 and 3 each token's
    choices together. -1 stands for a row of zeros. Without (T, k) `scales`, `k` counts the choices.
    """
    x = of_kind("expanded_permuted_rows", expanded_permuted_rows)
    require_rank("expanded_permuted_rows", x.layout.spec, 2, 3)
    x, weights = as_rows(x), None if scales is None else wide_as(x, "scales", scales, "T", "k")
    places = indices_of(
        "expanded_src_to_dst_row",
        expanded_src_to_dst_row,
        "T·k" if weights is None else weights.size,
        beside=x,
    )
    choices = at_least(1, "k", k if weights is None else weights.shape[1])
    if places.size % choices:
        raise ValueError(f"k is {k}; expected a divisor of the {places.size} rows")
    tokens = places.size // choices
    places = bind(prims.checked_ids, places + 1, count=len(x) + 1) - 1
    places = (
        places.reshape(tokens, choices)
        if among("drop_pad_mode", drop_pad_mode, 0, 1, 2, 3) > 1
        else places.reshape(choices, tokens).T
    )
    y = weighted_rows(x, places, weights)
    if bias is not None:
        if export_for_source_row is None:
            raise ValueError("got bias without export_for_source_row; expected each row's expert")
        experts = indices_of(
            "export_for_source_row", export_for_source_row, tokens, choices, beside=x
        )
        bias = shaped("bias", bias, "E", x.shape[1], beside=x)
        y = y + cast(weighted_rows(bias, from_the_front(experts, bias), weights), y.dtype)
    for name, skip in (("skip1", skip1), ("skip2", skip2)):
        y = y if skip is None else y + wide_as(x, name, skip, *y.shape)
    return cast(y, x.dtype)


@operator(unsupported="tokens_dtype")
def npu_moe_re_routing(
    tokens: Tensor,
    expert_token_num_per_rank: Tensor,
    *,
    per_token_scales: Tensor | None = None,
    expert_token_num_type: int = 1,
    idx_type: int = 0,
    tokens_dtype: Any = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tokens that came rank by rank, sorted by expert; their scales, old rows and experts' counts.

    `expert_token_num_per_rank` is (ranks, experts). Rows after those that it counts stay in place.
    """
    x = shaped("tokens", tokens, "A", "H", kinds=_TOKENS)
    counts = shaped(
        "expert_token_num_per_rank",
        expert_token_num_per_rank,
        "ranks",
        "E",
        kinds=dtypes.INTEGRAL,
        beside=x,
    )
    runs = Groups.of("expert_token_num_per_rank", counts.reshape(counts.size), SIZES, x).owners()
    order = xp.argsort(xp.where(runs < counts.size, runs % counts.shape[1], counts.shape[1]))
    scales = (
        nothing(x, shape=(len(x),))
        if per_token_scales is None
        else xp.take(of_kind("per_token_scales", per_token_scales, beside=x), order, 0)
    )
    totals = xp.sum(counts, 0, dtype=counts.dtype)
    totals = (
        totals
        if zero_or_one("expert_token_num_type", expert_token_num_type)
        else xp.cumulative_sum(totals, dtype=counts.dtype)
    )
    return (
        xp.take(x, order, 0),
        scales,
        inverse(order) if zero_or_one("idx_type", idx_type) else cast(order, dtypes.int32),
        totals,
    )
