"""opwire's errors as those that PyTorch's libraries catch."""

from pathlib import Path
from traceback import walk_tb

import torch

from opwire.wire import errors

_HERE = Path(__file__).parent


class OutOfMemoryError(
    errors.OutOfMemoryError,
    torch.OutOfMemoryError,
    code=errors.OutOfMemoryError.code,
    status=errors.OutOfMemoryError.status,
):
    """Defining this has the client raise it for that code.

    Any wait may raise it, so only its traceback tells whether the program was using PyTorch. If
    so, it opens with the words that batch-size finders look for.
    """

    opening = "NPU out of memory. "

    def __str__(self) -> str:
        files = (Path(frame.f_code.co_filename) for frame, _ in walk_tb(self.__traceback__))
        return self.opening * any(_HERE in file.parents for file in files) + super().__str__()

    @property
    def args(self) -> tuple[str]:
        return (str(self),)

    @args.setter
    def args(self, args: tuple[object, ...]) -> None:
        BaseException.__init__(self, *args)
