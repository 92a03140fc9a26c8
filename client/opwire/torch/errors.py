"""opwire's errors as those that PyTorch's libraries catch."""

import torch

from opwire.wire import errors


class OutOfMemoryError(
    errors.OutOfMemoryError,
    torch.OutOfMemoryError,
    code=errors.OutOfMemoryError.code,
    status=errors.OutOfMemoryError.status,
):
    """Defining this has the client raise it for that code. Batch-size finders read its text."""

    opening = "NPU out of memory. "

    def __init__(self, message: str) -> None:
        super().__init__(self.opening + message.removeprefix(self.opening))
