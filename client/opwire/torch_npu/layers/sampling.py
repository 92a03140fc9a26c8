"""Choosing the next token, and stepping a decoder's bookkeeping on."""

import math
from typing import Any

import opwire.array_api as xp
from opwire import nn, prims, random
from opwire.array_api.arguments import at_least, real
from opwire.array_api.dispatch import bind, copy_into
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import indices_of, of_kind, shaped, target
from opwire.torch_npu.signatures import operator

__all__ = ["npu_advance_step_flashattn", "npu_sim_exponential_", "npu_top_k_top_p"]


@operator()
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    """(B, V) logits with -inf for all but each row's `k` largest, and then its nucleus of mass `p`.

    Logits that tie with the k-th are kept, and so is the largest. A `k` below 1 raises at the
    next wait.
    """
    x = shaped("logits", logits, "B", "V")
    if p is None and k is None:
        raise ValueError("p and k are both None; expected at least one")
    rising, last = xp.sort(x, -1), x.shape[1] - 1
    # A logit is kept if it is above this one, or equal to it and not among the first `ties`.
    dropped = xp.zeros((len(x), 1), dtypes.int64, device=x.device)
    if k is not None:
        rank = xp.minimum(indices_of("k", k, len(x), beside=x) - 1, last)
        dropped = last - bind(prims.checked_ids, rank, count=last + 1)[:, None]
    least = xp.take_along_axis(rising, dropped)
    if p is None:
        return xp.where(x < least, -math.inf, x)
    mass = xp.cumulative_sum(nn.softmax(xp.where(rising < least, -math.inf, wide(rising))), -1)
    outside = cast(1 - shaped("p", p, len(x), beside=x), mass.dtype)[:, None]
    dropped = xp.minimum(xp.count_nonzero(mass <= outside, -1, keepdims=True), last)
    least = xp.take_along_axis(rising, dropped)
    ties = dropped - xp.count_nonzero(x < least, -1, keepdims=True)
    is_tied = x == least
    early = xp.cumulative_sum(is_tied, -1, dtype=dtypes.int32) <= cast(ties, dtypes.int32)
    return xp.where((x < least) | (is_tied & early), -math.inf, x)


@operator(writes="self")
def npu_sim_exponential_(self: Tensor, lambd: float = 1, *, generator: Any = None) -> Tensor:
    """Fill `self` with exponential numbers of rate `lambd`."""
    x = of_kind("self", target("self", self))
    if not real("lambd", lambd) > 0:
        raise ValueError(f"lambd is {lambd}; expected a positive rate")
    return x.fill(
        random.exponential(1 / lambd, x.shape, dtype=x.dtype, device=x.device, seed=generator)
    )


@operator(writes="input_tokens input_positions seq_lens slot_mapping")
def npu_advance_step_flashattn(
    input_tokens: Tensor,
    sampled_token_ids: Tensor,
    input_positions: Tensor,
    seq_lens: Tensor,
    slot_mapping: Tensor,
    block_tables: Tensor,
    num_seqs: int,
    num_queries: int,
    block_size: int,
    *,
    spec_token: Tensor | None = None,
    accepted_num: Tensor | None = None,
) -> None:
    """Set a paged decoder's tokens, positions, lengths and cache slots for its next step.

    Sequences from `num_queries` on are padding. With `spec_token`, each sequence has a place for
    its last accepted token and one for each guess, and moves on by `accepted_num` + 1.
    """
    named = {
        "input_tokens": input_tokens,
        "input_positions": input_positions,
        "seq_lens": seq_lens,
        "slot_mapping": slot_mapping,
    }
    like, count = target("input_tokens", input_tokens), at_least(1, "num_seqs", num_seqs)
    if at_least(1, "num_queries", num_queries) > count:
        raise ValueError(f"num_queries is {num_queries}; expected at most {count}")
    if (spec_token is None) != (accepted_num is None):
        raise ValueError("got one of spec_token and accepted_num; expected both or neither")
    guesses = (
        None
        if spec_token is None
        else indices_of("spec_token", spec_token, num_queries, "n", beside=like)
    )
    width = 1 if guesses is None else 1 + guesses.shape[1]
    _, places, lengths, _ = (
        indices_of(name, target(name, x), count * width, beside=like).reshape(count, width)
        for name, x in named.items()
    )
    tokens = indices_of("sampled_token_ids", sampled_token_ids, num_queries, width, beside=like)
    if guesses is None or accepted_num is None:
        places = lengths[:num_queries]
    else:
        places = (
            places[:num_queries]
            + indices_of("accepted_num", accepted_num, num_queries, beside=like)[:, None]
            + 1
        )
        last = xp.maximum(xp.count_nonzero(tokens >= 0, 1, keepdims=True) - 1, 0)
        tokens = xp.concat([xp.take_along_axis(tokens, last), guesses], 1)
    tables = indices_of("block_tables", block_tables, count, "blocks", beside=like)[:num_queries]
    size = at_least(1, "block_size", block_size)
    slots = xp.take_along_axis(tables, places // size) * size + places % size
    padding = [(0, count - num_queries), (0, 0)]
    values = (
        xp.pad(tokens, padding),
        xp.pad(places, padding),
        xp.concat([places + 1, lengths[num_queries:]]),
        xp.pad(slots, padding, constant_values=-1),
    )
    copy_into(
        [*named.values()],
        [cast(y, x.dtype).reshape(x.shape) for x, y in zip(named.values(), values, strict=True)],
    )
