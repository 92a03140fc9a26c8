"""Each operator of `c10d`, as an exchange or a reduction of flat tensors.

They take the group's `Peers`, and then the arguments of the operator's schema.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import opwire.array_api as xp
from opwire.array_api.dispatch import copy_into
from opwire.array_api.tensor import Tensor
from opwire.torch.distributed.peers import NOTHING, Peers, Span

Tensors: TypeAlias = Sequence[Tensor]


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"got {len(items)} tensors for this rank; expected one")
    return items[0]


def _for_each_rank(peers: Peers, tensors: Tensors) -> Tensors:
    if len(tensors) != peers.size:
        raise ValueError(f"got {len(tensors)} tensors; expected one for each of {peers.size} ranks")
    return tensors


def _spans(sizes: Sequence[int]) -> list[Span]:
    return list(map(Span, accumulate(sizes, initial=0), sizes))


def _joined(peers: Peers, parts: Tensors) -> tuple[Tensor, list[Span]]:
    if len({x.dtype for x in _for_each_rank(peers, parts)}) > 1:
        raise TypeError("the tensors have several dtypes; expected one")
    return xp.concat([x.reshape(-1) for x in parts]), _spans([x.size for x in parts])


def _even_spans(peers: Peers, x: Tensor) -> list[Span]:
    if x.size % peers.size:
        raise ValueError(f"a tensor of shape {x.shape} does not divide among {peers.size} ranks")
    return _spans([x.size // peers.size] * peers.size)


def _row_spans(peers: Peers, x: Tensor, rows: Sequence[int]) -> list[Span]:
    if not rows and x.ndim and not len(x) % peers.size:
        return _even_spans(peers, x)
    if len(rows) != peers.size or (sum(rows),) != x.shape[:1] or min(rows) < 0:
        raise ValueError(
            f"split sizes {list(rows)} do not divide the rows of a tensor of shape {x.shape} "
            f"among {peers.size} ranks"
        )
    return _spans([count * (x.size // max(len(x), 1)) for count in rows])


def _only_for(peers: Peers, rank: int, value: Any, otherwise: Any) -> list[Any]:
    if not 0 <= rank < peers.size:
        raise ValueError(f"the root is rank {rank}; expected 0 to {peers.size - 1}")
    return [value if other == rank else otherwise for other in range(peers.size)]


def _store(target: Tensor, values: Tensor) -> None:
    if values.dtype is not target.dtype:
        raise TypeError(f"the output is {target.dtype}; expected {values.dtype}, as the input is")
    copy_into([target], [values.reshape(target.shape)])


def _move(
    peers: Peers,
    name: str,
    data: Tensor,
    spans: list[Span],
    targets: Sequence[Tensor | None],
    timeout: int = -1,
    **_: Any,
) -> None:
    """Give each rank its span of `data`, and store what each gives in its target."""
    wanted = [0 if x is None else x.size for x in targets]
    pieces = peers.exchange(name, data, spans, wanted, timeout)
    # This rank's own piece goes first, since a target may overlap it.
    for rank in sorted(pieces, key=lambda rank: rank != peers.rank):
        if (target := targets[rank]) is not None:
            _store(target, pieces[rank])


def _move_into(
    peers: Peers,
    name: str,
    data: Tensor,
    spans: list[Span],
    output: Tensor,
    places: list[Span],
    **options: Any,
) -> None:
    """`_move`, into spans of one tensor."""
    flat = output.reshape(-1) if output.layout.contiguous else output.copy().reshape(-1)
    _move(peers, name, data, spans, [place.of(flat) for place in places], **options)
    if not output.layout.contiguous:
        _store(output, flat)


def _reduce_into(
    peers: Peers,
    name: str,
    data: Tensor,
    spans: list[Span],
    output: Tensor,
    *,
    reduce_op: str,
    timeout: int = -1,
    **_: Any,
) -> None:
    if (size := spans[peers.rank].size) not in (0, output.size):
        raise ValueError(f"{name}: the output has {output.size} elements; expected {size}")
    if (result := peers.reduce(name, data, spans, reduce_op, timeout)) is not None:
        _store(output, result)


def _whole(peers: Peers, x: Tensor) -> list[Span]:
    return [Span(0, x.size)] * peers.size


def all_reduce(peers: Peers, tensors: Tensors, **options: Any) -> None:
    for x in tensors:
        _reduce_into(peers, "all_reduce", x, _whole(peers, x), x, **options)


def reduce(peers: Peers, tensors: Tensors, *, root_rank: int, **options: Any) -> None:
    x = _only(tensors)
    spans = _only_for(peers, root_rank, Span(0, x.size), NOTHING)
    _reduce_into(peers, "reduce", x, spans, x, **options)


def reduce_scatter(peers: Peers, outputs: Tensors, inputs: list[Tensors], **options: Any) -> None:
    _reduce_into(peers, "reduce_scatter", *_joined(peers, _only(inputs)), _only(outputs), **options)


def reduce_scatter_tensor(peers: Peers, output: Tensor, x: Tensor, **options: Any) -> None:
    _reduce_into(peers, "reduce_scatter", x, _even_spans(peers, x), output, **options)


def broadcast(peers: Peers, tensors: Tensors, *, root_rank: int, **options: Any) -> None:
    x = _only(tensors)
    if peers.rank == root_rank:
        spans = _only_for(peers, root_rank, NOTHING, Span(0, x.size))
        _move(peers, "broadcast", x, spans, [None] * peers.size, **options)
    else:
        targets = _only_for(peers, root_rank, x, None)
        _move(peers, "broadcast", x, [NOTHING] * peers.size, targets, **options)


def all_gather(peers: Peers, outputs: list[Tensors], inputs: Tensors, **options: Any) -> None:
    x, targets = _only(inputs), _for_each_rank(peers, _only(outputs))
    _move(peers, "all_gather", x, _whole(peers, x), targets, **options)


def all_gather_many(peers: Peers, outputs: list[Tensors], inputs: Tensors, **options: Any) -> None:
    for x, targets in zip(inputs, zip(*outputs, strict=True), strict=True):
        all_gather(peers, [targets], [x], **options)


def all_gather_tensor(peers: Peers, output: Tensor, x: Tensor, **options: Any) -> None:
    places = _even_spans(peers, output)
    _move_into(peers, "all_gather", x, _whole(peers, x), output, places, **options)


def gather(
    peers: Peers, outputs: list[Tensors], inputs: Tensors, *, root_rank: int, **options: Any
) -> None:
    x, is_root = _only(inputs), peers.rank == root_rank
    targets = _for_each_rank(peers, _only(outputs)) if is_root else [None] * peers.size
    spans = _only_for(peers, root_rank, Span(0, x.size), NOTHING)
    _move(peers, "gather", x, spans, targets, **options)


def gather_tensor(
    peers: Peers, output: Tensor, x: Tensor, *, root_rank: int, **options: Any
) -> None:
    places = _even_spans(peers, output) if peers.rank == root_rank else [NOTHING] * peers.size
    spans = _only_for(peers, root_rank, Span(0, x.size), NOTHING)
    _move_into(peers, "gather", x, spans, output, places, **options)


def scatter(
    peers: Peers, outputs: Tensors, inputs: list[Tensors], *, root_rank: int, **options: Any
) -> None:
    output, is_root = _only(outputs), peers.rank == root_rank
    data, spans = _joined(peers, _only(inputs)) if is_root else (output, [NOTHING] * peers.size)
    _move(peers, "scatter", data, spans, _only_for(peers, root_rank, output, None), **options)


def all_to_all(peers: Peers, outputs: Tensors, inputs: Tensors, **options: Any) -> None:
    _move(peers, "all_to_all", *_joined(peers, inputs), _for_each_rank(peers, outputs), **options)


def all_to_all_tensor(
    peers: Peers,
    output: Tensor,
    x: Tensor,
    *,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    **options: Any,
) -> None:
    spans = _row_spans(peers, x, input_split_sizes)
    places = _row_spans(peers, output, output_split_sizes)
    _move_into(peers, "all_to_all", x, spans, output, places, **options)


def barrier(peers: Peers, x: Tensor, **options: Any) -> None:
    """As on CUDA, it also waits for the work that each rank has queued."""
    x.device.synchronize()
    _move(peers, "barrier", x, [NOTHING] * peers.size, [None] * peers.size, **options)


def send(peers: Peers, tensors: Tensors, *, dst: int, tag: int) -> None:
    peers.send(_only(tensors), dst, tag)


def receive(peers: Peers, tensors: Tensors, *, src: int, tag: int) -> None:
    if (values := peers.receive(x := _only(tensors), src, tag)) is not None:
        _store(x, values)


def _receive_from_any(*_: Any, **__: Any) -> None:
    raise NotImplementedError("recv: src is None; as with NCCL, the sender's rank must be given")


def _in_pairs(
    function: Callable[..., None], peers: Peers, outputs: Tensors, inputs: Tensors, **options: Any
) -> None:
    for output, x in zip(outputs, inputs, strict=True):
        function(peers, output, x, **options)


OPERATORS: dict[str, Callable[..., None]] = {
    "_allgather_base_": all_gather_tensor,
    "_reduce_scatter_base_": reduce_scatter_tensor,
    "allgather_": all_gather,
    "allgather_coalesced_": all_gather_many,
    "allgather_into_tensor_coalesced_": partial(_in_pairs, all_gather_tensor),
    "allreduce_": all_reduce,
    "allreduce_coalesced_": all_reduce,
    "alltoall_": all_to_all,
    "alltoall_base_": all_to_all_tensor,
    "barrier": barrier,
    "broadcast_": broadcast,
    "gather_": gather,
    "gather_into_tensor_": gather_tensor,
    "recv_": receive,
    "recv_any_source_": _receive_from_any,
    "reduce_": reduce,
    "reduce_scatter_": reduce_scatter,
    "reduce_scatter_tensor_coalesced_": partial(_in_pairs, reduce_scatter_tensor),
    "scatter_": scatter,
    "send": send,
}
