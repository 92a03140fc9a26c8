"""Linear attention by the gated delta rule, whose whole past is one matrix for each head."""

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import real
from opwire.array_api.dispatch import bind, bind_all, writing
from opwire.array_api.promotion import cast, scalar, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.attention.layouts import Packing, by_heads
from opwire.torch_npu.attention.pages import write_tokens
from opwire.torch_npu.operands import indices_of, nothing, shaped, target, wide_as
from opwire.torch_npu.signatures import operator

__all__ = [
    "npu_chunk_gated_delta_rule",
    "npu_recurrent_gated_delta_rule",
    "npu_recurrent_gated_delta_rule_functional",
]


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    states: Tensor,
    ends: Tensor,
    beta: Tensor | None,
    scale: float | None,
    g: Tensor | None,
    gk: Tensor | None,
    *,
    keeps_all: bool,
) -> tuple[Tensor, Tensor]:
    (tokens, _, depth), heads = query.shape, value.shape[1]
    rows = wide(query) * (max(depth, 1) ** -0.5 if scale is None else real("scale", scale))
    rates = (
        xp.ones((tokens, heads), rows.dtype, device=rows.device)
        if beta is None
        else wide_as(query, "beta", beta, tokens, heads)
    )
    logs = scalar(0, rows.dtype) if g is None else wide_as(query, "g", g, tokens, heads)[..., None]
    logs = logs if gk is None else logs + wide_as(query, "gk", gk, tokens, heads, depth)
    inputs = [
        rows,
        wide_as(query, "key", key, *query.shape),
        cast(value, rows.dtype),
        rates,
        xp.broadcast_to(xp.exp(logs), (tokens, heads, depth)),
        cast(states, rows.dtype),
        ends,
    ]
    result, kept = bind_all(prims.gated_delta, inputs, {"keeps_all": keeps_all})
    return cast(result, value.dtype), cast(kept, states.dtype)


def _sequences(query: Tensor, actual_seq_lengths: Tensor | None) -> Packing:
    return Packing.by_sizes(
        "actual_seq_lengths", actual_seq_lengths, by_heads("query", query, "TND")
    )


@operator()
def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    actual_seq_lengths: Tensor | None = None,
    scale: float | None = None,
    g: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's result, and each sequence's last (heads, value features, key features) state.

    A token multiplies the state S by exp(g), adds beta · (value - S · key) ⊗ key, and gives
    scale · S · query. The tokens are (T, heads, features), and the lengths are not cumulative.
    """
    query = shaped("query", query, "T", "N", "D")
    value, ends = (
        shaped("value", value, len(query), "N", "D", beside=query),
        _sequences(query, actual_seq_lengths).ends,
    )
    shape = (ends.size, *value.shape[1:], query.shape[2])
    states = (
        nothing(query, query.dtype, shape)
        if initial_state is None
        else shaped("initial_state", initial_state, *shape, beside=query)
    )
    return _delta_rule(query, key, value, states, ends, beta, scale, g, None, keeps_all=False)


@operator(writes="state")
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor | None = None,
    scale: float | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> Tensor:
    """`npu_chunk_gated_delta_rule` for a few tokens, each of which keeps its state in `state`.

    `ssm_state_indices` has each token's place there. A sequence starts from that of its first
    token, or of its last accepted one. `gk` is like `g`, for each feature of the key.
    """
    query = shaped("query", query, "T", "N", "D")
    value, sequences = (
        shaped("value", value, len(query), "N", "D", beside=query),
        _sequences(query, actual_seq_lengths),
    )
    shaped("state", target("state", state), "places", *value.shape[1:], query.shape[2])
    tokens = xp.arange(len(query), device=query.device)
    places = (
        tokens
        if ssm_state_indices is None
        else indices_of("ssm_state_indices", ssm_state_indices, len(query), beside=query)
    )
    first = sequences.starts
    if num_accepted_tokens is not None:
        first = (
            first
            + indices_of("num_accepted_tokens", num_accepted_tokens, len(sequences), beside=query)
            - 1
        )
    first = xp.where(
        sequences.sizes.values > 0, xp.take(places, xp.clip(first, 0, len(query) - 1)), 0
    )
    with writing(state):
        states = xp.take(state, bind(prims.checked_ids, first, count=len(state)), 0)
        result, kept = _delta_rule(
            query, key, value, states, sequences.ends, beta, scale, g, gk, keeps_all=True
        )
        write_tokens(
            ("ssm_state_indices", xp.where(tokens < sequences.ends[-1], places, -1)),
            False,
            state=(state[:, None], kept),
        )
    return result


@operator()
def npu_recurrent_gated_delta_rule_functional(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor | None = None,
    scale: float | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`npu_recurrent_gated_delta_rule` on a copy of `state`, which comes second."""
    state = tensor(state).copy()
    return npu_recurrent_gated_delta_rule(
        query,
        key,
        value,
        state,
        beta=beta,
        scale=scale,
        actual_seq_lengths=actual_seq_lengths,
        ssm_state_indices=ssm_state_indices,
        num_accepted_tokens=num_accepted_tokens,
        g=g,
        gk=gk,
    ), state
