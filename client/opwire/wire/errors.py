"""The error tree. Each class has the code and the HTTP status that it travels under."""

from typing import ClassVar

import numpy as np

__all__ = [
    "AuthenticationError", "BusyError", "ContextLostError", "ForbiddenError",
    "IndexOutOfRangeError", "InvalidRequestError", "InvalidValueError", "LimitError", "LinAlgError",
    "NotFoundError", "OpwireError", "OutOfMemoryError", "ServerUnreachableError",
]  # fmt: skip

_BY_CODE: dict[str, type["OpwireError"]] = {}


class OpwireError(Exception):
    """Base of every error that a server, or the way to it, reports."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500

    def __init_subclass__(cls, *, code: str, status: int) -> None:
        cls.code, cls.status = code, status
        _BY_CODE[code] = cls


class InvalidRequestError(OpwireError, ValueError, code="invalid_request", status=400):
    """A request is malformed, or asks for something that cannot be. None of it was applied."""


class AuthenticationError(OpwireError, code="unauthenticated", status=401):
    """The token is missing or wrong."""


class ForbiddenError(OpwireError, code="forbidden", status=403):
    """The request came from a web page that is not listed, or needs the operator's token."""


class NotFoundError(OpwireError, LookupError, code="not_found", status=404):
    """No such route, operator or handle."""


class NotKeptError(OpwireError, code="not_kept", status=409):
    """A batch recalls a copy that the server lacks. Nothing was applied; send it with the bytes."""


class ContextLostError(OpwireError, code="context_lost", status=410):
    """The context and its tensors are gone: it was closed or expired, or the server restarted."""


class LimitError(OpwireError, code="limit_exceeded", status=413):
    """A request is past one of the server's limits."""


class BusyError(OpwireError, code="busy", status=429):
    """The tenant has too much under way for now. Nothing was applied; send it again."""


class OutOfMemoryError(OpwireError, MemoryError, code="out_of_memory", status=413):
    """A result does not fit under the server's memory limit. Existing tensors are intact."""


class IndexOutOfRangeError(OpwireError, IndexError, code="index_out_of_range", status=422):
    """An index held in a tensor is out of range."""


class InvalidValueError(OpwireError, ValueError, code="invalid_value", status=422):
    """An operator cannot take the values that it was given."""


class LinAlgError(OpwireError, np.linalg.LinAlgError, code="linalg", status=422):
    """A matrix is singular or not positive definite, or a factorisation did not converge."""


class ServerUnreachableError(OpwireError, ConnectionError, code="unreachable", status=503):
    """No opwire server answers at the address."""

    # Whether the answer said to try again soon.
    may_pass = False


def error_from(code: str, message: str) -> OpwireError:
    return _BY_CODE.get(code, OpwireError)(message)
