"""`/v1/ops`: any public function, called by name in one request."""

import difflib
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from starlette.datastructures import Headers

from opwire.array_api.catalog import BAD_ARGUMENT, function_list, served_functions
from opwire.wire.errors import InvalidRequestError, NotFoundError, OpwireError, OutOfMemoryError
from opwire.wire.messages import FunctionList
from opwire_service.api.bounds import decoded_bytes
from opwire_service.api.codec import accepts_msgpack, decode, read_body, respond, sends_msgpack
from opwire_service.api.function_call import MAX_CALL_BYTES, FunctionCall, Invocation
from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.inline_tensors import Encoding
from opwire_service.api.loop import in_thread
from opwire_service.api.openapi import described
from opwire_service.api.pool import require_routed
from opwire_service.engine.engine import Engine
from opwire_service.engine.tenancy import Tenancy

router = APIRouter(prefix="/v1/ops", tags=["ops"])


class Outputs(msgspec.Struct):
    """A function's results, in order."""

    outputs: list[Any]


@router.get("", **described(answer=FunctionList))
async def list_ops(request: Request) -> Response:
    """The functions that can be called."""
    on_cpu = list(engine_of(request).device.on_cpu)
    return respond(request.headers, FunctionList(function_list().ops, on_cpu))


@router.post("/{name}", **described(FunctionCall, Outputs))
async def call_op(request: Request, name: str) -> Response:
    """Call a function by its dotted name, such as `nn.softmax`."""
    function = served_functions().get(name.removeprefix("opwire."))
    if function is None:
        close = difflib.get_close_matches(name[:100], served_functions(), n=1)
        hint = f"did you mean {close[0]}?" if close else "GET /v1/ops lists them"
        raise NotFoundError(f"there is no function named {name[:100]!r}; {hint}")
    tenancy = tenancy_of(request)
    with tenancy.account.reserving() as reserve:
        body = await read_body(request, MAX_CALL_BYTES, reserve)
        call = partial(_call, engine_of(request), tenancy, function, request.headers, body)
        return await in_thread(tenancy, call)


def _call(
    engine: Engine,
    tenancy: Tenancy,
    function: Callable[..., Any],
    headers: Headers,
    body: bytearray,
) -> Response:
    msgpack = sends_msgpack(headers)
    try:
        with tenancy.account.reserving() as reserve:
            reserve(decoded_bytes(body, msgpack=msgpack))
            call = FunctionCall.model_validate(decode(body, dict, msgpack=msgpack))
            require_routed(headers, call.context or "")
            raw = call.encoding == "data" and accepts_msgpack(headers)
            encoding: Encoding = "bytes" if raw else call.encoding
            with Invocation(engine, tenancy, call, reserve) as invocation:
                return respond(headers, Outputs(invocation.run(function, encoding)))
    except OpwireError as error:
        # Any further line is the calling site, which here is the server's own.
        raise type(error)(str(error).partition("\n")[0]) from None
    except MemoryError:
        raise OutOfMemoryError("the call needs more memory than the server has") from None
    except ValidationError as error:
        raise InvalidRequestError(describe_problems(error.errors())) from None
    except (*BAD_ARGUMENT, RecursionError) as error:
        raise InvalidRequestError(str(error)) from None


def describe_problems(problems: Any) -> str:
    """pydantic's findings, without the input that they would echo."""
    return "; ".join(f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in problems[:5])
