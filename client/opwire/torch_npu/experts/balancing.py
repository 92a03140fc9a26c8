"""Spreading tokens over the replicas of each expert."""

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import indices_of, shaped, spread_over, zero_or_one
from opwire.torch_npu.signatures import operator

__all__ = ["npu_moe_update_expert"]


@operator()
def npu_moe_update_expert(
    expert_ids: Tensor,
    eplb_table: Tensor,
    *,
    expert_scales: Tensor | None = None,
    pruning_threshold: Tensor | None = None,
    active_mask: Tensor | None = None,
    local_rank_id: int = -1,
    world_size: int = -1,
    balance_mode: int = 0,
) -> tuple[Tensor, Tensor]:
    """A replica for each of (T, k) chosen experts, and which choices are kept.

    A row of `eplb_table` has the number of an expert's replicas, and then those. Mode 0 picks one
    by the rank, and mode 1 by the token. A choice is dropped if its token is not active, or if
    its share of the token's `expert_scales` is below `pruning_threshold`.
    """
    ids = shaped("expert_ids", expert_ids, "T", "k", kinds=dtypes.INTEGRAL)
    table = indices_of("eplb_table", eplb_table, "E", "F", beside=ids)
    experts = bind(prims.checked_ids, cast(ids, dtypes.int64), count=len(table))
    counts = bind(prims.checked_ids, (table[:, 0] - 1)[experts], count=table.shape[1] - 1) + 1
    if zero_or_one("balance_mode", balance_mode):
        replicas = xp.arange(len(ids), device=ids.device)[:, None] % counts
    elif at_least(0, "local_rank_id", local_rank_id) < at_least(1, "world_size", world_size):
        replicas = local_rank_id // -(-world_size // counts)
    else:
        raise ValueError(f"local_rank_id is {local_rank_id}; expected less than {world_size}")
    kept = xp.ones(ids.shape, dtypes.bool_, device=ids.device)
    if expert_scales is not None and pruning_threshold is not None:
        scales = wide(shaped("expert_scales", expert_scales, *ids.shape, beside=ids))
        shares = spread_over(scales, "pruning_threshold", pruning_threshold)
        kept = scales >= shares * xp.sum(scales, -1, keepdims=True)
    elif expert_scales is not None or pruning_threshold is not None:
        raise ValueError("got one of expert_scales and pruning_threshold; expected both or neither")
    if active_mask is not None:
        active = shaped("active_mask", active_mask, len(ids), kinds=dtypes.BOOLEAN, beside=ids)
        kept = kept & active[:, None]
    return cast(table[:, 1:][experts, replicas], ids.dtype), kept
