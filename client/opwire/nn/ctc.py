"""The CTC loss and its gradient."""

import math
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank
from opwire.prims.layout import Shape


def _padded(targets: Tensor, lengths: Shape, counts: Tensor, blank: int) -> Tensor:
    """One row of labels for each sequence, filled up with blanks."""
    places = xp.arange(max(lengths), device=targets.device)
    used = places < counts
    if targets.ndim == 1 and len(targets) == sum(lengths):
        starts = xp.cumulative_sum(counts, axis=0) - counts
        return xp.where(used, targets[(starts + places) * used], blank)
    if targets.ndim == 2 and len(targets) == len(lengths) and targets.shape[1] >= len(places):
        return xp.where(used, targets[:, : len(places)], blank)
    raise ValueError(f"targets has shape {targets.shape}; expected lengths {lengths}")


def _sequences(
    log_probs: Tensor, targets: Tensor, input_lengths: Shape, target_lengths: Shape, blank: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The class of each state of each sequence, and columns of their lengths and last states."""
    require_rank("log_probs", log_probs.layout.spec, 3, 3)
    require_dtype("log_probs", log_probs.layout.spec, dtypes.FLOATING)
    frames, batch, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise ValueError(f"blank is {blank}; expected 0 to {classes - 1}")
    if (
        not len(input_lengths) == len(target_lengths) == batch
        or min(*input_lengths, *target_lengths) < 0
        or max(input_lengths) > frames
    ):
        raise ValueError(
            f"the lengths are {input_lengths} and {target_lengths}; expected {batch} of each, "
            f"none negative, and no input longer than {frames}"
        )
    device = log_probs.device
    lengths, counts = xp.asarray([input_lengths, target_lengths], device=device)[..., None]
    labels = _padded(cast(targets, dtypes.int64), target_lengths, counts, blank)
    # A blank comes before, between and after the labels.
    states = xp.full((batch, 2 * labels.shape[1] + 1), blank, device=device)
    states[:, 1::2] = bind(prims.checked_ids, labels, count=classes)
    return states, lengths, 2 * counts


def _by_sequence(x: Tensor) -> Tensor:
    return xp.arange(x.shape[1], device=x.device)[:, None]


def _paths(emitted: Tensor, states: Tensor) -> Tensor:
    two_back = xp.concat([states[:, :2], states[:, :-2]], axis=1)
    skips = xp.where(states == two_back, scalar(-math.inf, emitted.dtype), 0)
    return bind(prims.ctc_paths, emitted, skips[None])


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Shape,
    target_lengths: Shape,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Any:
    states, lengths, last = _sequences(log_probs, targets, input_lengths, target_lengths, blank)
    each = _by_sequence(log_probs)
    paths = _paths(wide(log_probs[:, each, states]), states)
    on_label = xp.where(last > 0, paths[lengths, each, last - 1], -math.inf)
    loss = -xp.logaddexp(paths[lengths, each, last], on_label)[:, 0]
    return cast(loss, log_probs.dtype), xp.moveaxis(paths[1:], 0, 1)


def ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Shape,
    target_lengths: Shape,
    loss: Tensor,
    log_alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    states, lengths, last = _sequences(log_probs, targets, input_lengths, target_lengths, blank)
    each, exact = _by_sequence(log_probs), wide(log_probs)
    frames = xp.arange(len(log_probs), device=log_probs.device)[:, None, None]
    places = xp.arange(states.shape[1], device=log_probs.device)
    # The paths from a state to the end are those of the sequence in reverse.
    mirror = xp.maximum(lengths - 1 - frames, 0), each, xp.maximum(last - places, 0)
    emitted = exact[:, each, states]
    onward = _paths(emitted[mirror], states[mirror[1:]])[1:][mirror]
    through = xp.moveaxis(log_alpha, 0, 1) + onward
    through = xp.where((places > last) | (through == -math.inf), -math.inf, through - emitted)
    # Every path is in some state in each frame, so these are the shares of the whole.
    shares = xp.exp(through - xp.logsumexp(through, -1, keepdims=True))
    # PyTorch's gradient has the probabilities added, which log_softmax's takes off again.
    slopes = bind(prims.scatter, xp.exp(exact), -shares, each, states, axis=1, mode="add")
    live = frames < lengths
    if zero_infinity:
        live = live & (loss != math.inf)[:, None]
    return cast(xp.where(live, slopes * grad[:, None], 0), log_probs.dtype)
