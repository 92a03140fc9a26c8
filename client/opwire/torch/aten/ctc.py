"""The CTC loss, by its forward recurrence. Autograd differentiates it frame by frame."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from opwire.torch.aten.table import composite


def _log_sum(*terms: torch.Tensor) -> torch.Tensor:
    """`logaddexp`, whose derivative is 0 and not NaN where every term is -inf."""
    stacked = torch.stack(terms)
    impossible = stacked.isneginf().all(0)
    return stacked.masked_fill(impossible, 0).logsumexp(0).masked_fill(impossible, -math.inf)


def _padded(targets: torch.Tensor, lengths: Sequence[int], blank: int) -> torch.Tensor:
    """One row of labels for each sequence, filled up with blanks."""
    counts = torch.tensor(lengths, device=targets.device)[:, None]
    places = torch.arange(max(lengths), device=targets.device)
    used = places < counts
    if targets.ndim == 1 and len(targets) == sum(lengths):
        return targets[(counts.cumsum(0) - counts + places) * used].where(used, blank)
    if targets.ndim == 2 and len(targets) == len(lengths) and targets.shape[1] >= len(places):
        return targets[:, : len(places)].where(used, blank)
    raise ValueError(f"targets has shape {tuple(targets.shape)}; expected lengths {lengths}")


@composite("_ctc_loss")
def _ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    blank: int = 0,
    zero_infinity: bool = False,
) -> Any:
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
    labels = _padded(targets.long(), target_lengths, blank)
    # The states of a path: a blank before, between and after the labels.
    states = labels.new_full((batch, 2 * labels.shape[1] + 1), blank)
    states[:, 1::2] = labels
    cannot_skip = states == pad(states, (2, 0), value=blank)[:, :-2]
    lengths = torch.tensor([input_lengths, target_lengths], device=device)[..., None]
    live = torch.arange(frames, device=device)[:, None, None] < lengths[0]
    log_probs = log_probs.where(live, 0)
    emitted = log_probs.gather(2, states.expand(frames, -1, -1))

    paths = pad(log_probs.new_zeros(batch, 1), (0, states.shape[1] - 1), value=-math.inf)
    for frame, running in zip(emitted[: max(input_lengths)], live, strict=False):
        earlier = pad(paths, (2, 0), value=-math.inf)
        skipping = earlier[:, :-2].masked_fill(cannot_skip, -math.inf)
        paths = (_log_sum(paths, earlier[:, 1:-1], skipping) + frame).where(running, paths)
    ends = pad(paths, (1, 0), value=-math.inf)
    loss = -_log_sum(*(ends.gather(1, 2 * lengths[1] + last)[:, 0] for last in (0, 1)))

    # PyTorch's gradient has the probabilities added, which log_softmax's takes off again.
    total = (log_probs.exp() * live).sum((0, 2))
    return loss + (total - total.detach()), paths.detach()
