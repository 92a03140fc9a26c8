"""What the routes share that run a function for their caller: a thread, a quota and refusals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from fastapi import Request, Response

from opwire.array_api.catalog import BAD_ARGUMENT
from opwire.wire.errors import InvalidRequestError, OpwireError, OutOfMemoryError
from opwire_service.api.calls.answers import Writer
from opwire_service.api.calls.bounds import Budget, decoded_bytes
from opwire_service.api.calls.function_call import MAX_CALL_BYTES, Invocation
from opwire_service.api.calls.long_json import WINDOW_BYTES, decode_long
from opwire_service.api.calls.spellings import FunctionCall
from opwire_service.api.codec import accepts_msgpack, decode, read_body, sends_msgpack
from opwire_service.api.connections import connection_of
from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.loop import in_thread

Answer = Callable[[Any, Budget], Response]


async def serve_call(request: Request, answer: Answer) -> Response:
    """Give the decoded body to `answer` on a thread, and cancel that if the caller hangs up."""
    tenancy = tenancy_of(request)
    with tenancy.account.reserving() as reserve:
        body, budget = await read_body(request, MAX_CALL_BYTES, reserve), Budget(reserve)
        with connection_of(request).on_hang_up(budget.cancel):
            return await in_thread(tenancy, lambda: _answer(request, answer, body, budget))


def call_function(
    request: Request, function: Callable[..., Any], call: FunctionCall, budget: Budget
) -> Response:
    tenancy = tenancy_of(request)
    writer = Writer(call.encoding, budget, msgpack=accepts_msgpack(request.headers))
    with Invocation(engine_of(request), tenancy, call, budget) as invocation:
        outputs = invocation.run(function, writer)
    return writer.response(outputs, tenancy.account)


def _answer(request: Request, answer: Answer, body: bytearray, budget: Budget) -> Response:
    budget.require_wanted()
    with as_refusals():
        return answer(_decode(body, budget, msgpack=sends_msgpack(request.headers)), budget)


@contextmanager
def as_refusals() -> Iterator[None]:
    """Turn what the client's code raises into errors that can travel."""
    try:
        yield
    except OpwireError as error:
        # Any further line is the calling site, which here is the server's own.
        raise type(error)(str(error).partition("\n")[0]) from None
    except MemoryError:
        raise OutOfMemoryError("the call needs more memory than the server has") from None
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{error}; the page /docs describes the fields") from None
    except (*BAD_ARGUMENT, RecursionError) as error:
        raise InvalidRequestError(str(error)) from None


def _decode(body: bytearray, budget: Budget, *, msgpack: bool) -> Any:
    if not body:
        return {}
    if len(body) > WINDOW_BYTES and not msgpack:
        return decode_long(body, budget)
    budget.reserve(decoded_bytes(body, msgpack=msgpack))
    return decode(body, dict, msgpack=msgpack)
