"""Turns exceptions into the vendor's status codes, and keeps the reason."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from opwire.aclnn import constants as acl
from opwire.array_api.catalog import BAD_ARGUMENT
from opwire.wire.errors import ContextLostError, OpwireError, ServerUnreachableError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# What becomes a status. Anything else is a fault of opwire's.
REPORTED = (*BAD_ARGUMENT, OpwireError, MemoryError)


class StatusError(ValueError):
    """A mistake that has a code of its own among the runtime's."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NullError(ValueError):
    """A required argument is null."""


class _Recent(threading.local):
    message = ""


_recent = _Recent()


def aclGetRecentErrMsg() -> str:
    """The reason for the latest call on this thread that failed, or "" if none has."""
    return _recent.message


def reason_of(error: Exception) -> str:
    return str(getattr(error, "unnamed_message", error))


def is_null(value: object) -> bool:
    return value is None or (type(value) is int and value == 0)


def require_present(**arguments: object) -> None:
    for name, value in arguments.items():
        if is_null(value):
            raise NullError(f"{name} is null; it is required")


def operator_status(error: Exception) -> int:
    if isinstance(error, OpwireError | MemoryError):
        return acl.ACLNN_ERR_RUNTIME_ERROR
    null = isinstance(error, NullError)
    return acl.ACLNN_ERR_PARAM_NULLPTR if null else acl.ACLNN_ERR_PARAM_INVALID


def runtime_status(error: Exception) -> int:
    if isinstance(error, StatusError):
        return error.status
    if isinstance(error, MemoryError):
        return acl.ACL_ERROR_RT_MEMORY_ALLOCATION
    if isinstance(error, ContextLostError | ServerUnreachableError):
        return acl.ACL_ERROR_RT_CONTEXT_NULL
    if isinstance(error, OpwireError):
        return acl.ACL_ERROR_RT_PARAM_INVALID
    return acl.ACL_ERROR_INVALID_PARAM


def _reporting(
    function: Callable[Parameters, Result], on_error: Callable[[Exception], Any]
) -> Callable[Parameters, Result]:
    @wraps(function)
    def reported(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except REPORTED as error:
            # The name of a function that an operator is made of would mean nothing to its caller.
            _recent.message = f"{function.__name__}: {reason_of(error)}"
            return on_error(error)  # type: ignore[no-any-return]

    return reported


def aclnn_status(function: Callable[Parameters, int]) -> Callable[Parameters, int]:
    """For a call that returns an `aclnnStatus` alone."""
    return _reporting(function, operator_status)


def first_phase(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a call that returns (workspace size, executor, `aclnnStatus`)."""
    return _reporting(function, lambda error: (0, None, operator_status(error)))


def null_on_error(function: Callable[Parameters, Result]) -> Callable[Parameters, Result | None]:
    """For a call that returns a handle and no status."""
    return _reporting(function, lambda _: None)


def acl_error(function: Callable[Parameters, int]) -> Callable[Parameters, int]:
    """For a call that returns an `aclError` alone."""
    return _reporting(function, runtime_status)


def value_and_acl_error(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a call that returns (a number, `aclError`)."""
    return _reporting(function, lambda error: (0, runtime_status(error)))


def two_values_and_acl_error(
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """For a call that returns (a number, another, `aclError`)."""
    return _reporting(function, lambda error: (0, 0, runtime_status(error)))
