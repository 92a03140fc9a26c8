"""The CTC loss and its gradient."""

from typing import Any

from opwire.nn.ctc import ctc_loss, ctc_loss_backward
from opwire.torch.aten.table import aten, kernel, lowering

lowering("_ctc_loss")(ctc_loss)
lowering("_ctc_loss_backward")(ctc_loss_backward)

# PyTorch leaves the lengths in tensors under `torch.func`.


@kernel("_ctc_loss.Tensor")
def _ctc_loss_of_tensors(log_probs: Any, targets: Any, frames: Any, labels: Any, *rest: Any) -> Any:
    lengths = (x.flatten().tolist() for x in (frames, labels))
    return aten._ctc_loss.default(log_probs, targets, *lengths, *rest)


@kernel("_ctc_loss_backward.Tensor")
def _ctc_loss_backward_of_tensors(*args: Any) -> Any:
    lengths = (x.flatten().tolist() for x in args[3:5])
    return aten._ctc_loss_backward.default(*args[:3], *lengths, *args[5:])
