"""`/v1/ops`: any public function, called by name in one request."""

import difflib
from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers

from opwire.array_api.catalog import BAD_ARGUMENT, function_list, served_functions
from opwire.wire.errors import InvalidRequestError, NotFoundError, OpwireError
from opwire.wire.messages import FunctionList
from opwire_service.api.codec import accepts_msgpack, decode, read_body, respond, sends_msgpack
from opwire_service.api.contexts import engine_of
from opwire_service.api.function_call import MAX_CALL_BYTES, FunctionCall, Invocation
from opwire_service.api.inline_tensors import Encoding
from opwire_service.api.openapi import described
from opwire_service.engine.engine import Engine

router = APIRouter(prefix="/v1/ops", tags=["ops"])


class Outputs(msgspec.Struct):
    """A function's results, in order."""

    outputs: list[Any]


@router.get("", **described(answer=FunctionList))
async def list_ops(request: Request) -> Response:
    """The functions that can be called."""
    return respond(request.headers, function_list())


@router.post("/{name}", **described(FunctionCall, Outputs))
async def call_op(request: Request, name: str) -> Response:
    """Call a function by its dotted name, such as `nn.softmax`."""
    function = served_functions().get(name.removeprefix("opwire."))
    if function is None:
        close = difflib.get_close_matches(name[:100], served_functions(), n=1)
        hint = f"did you mean {close[0]}?" if close else "GET /v1/ops lists them"
        raise NotFoundError(f"there is no function named {name[:100]!r}; {hint}")
    body = await read_body(request, MAX_CALL_BYTES)
    return await run_in_threadpool(_call, engine_of(request), function, request.headers, body)


def _call(
    engine: Engine, function: Callable[..., Any], headers: Headers, body: bytearray
) -> Response:
    try:
        call = FunctionCall.model_validate(decode(body, dict, msgpack=sends_msgpack(headers)))
        raw = call.encoding == "data" and accepts_msgpack(headers)
        encoding: Encoding = "bytes" if raw else call.encoding
        with Invocation(engine, call) as invocation:
            return respond(headers, Outputs(invocation.run(function, encoding)))
    except OpwireError as error:
        # Any further line is the calling site, which here is the server's own.
        raise type(error)(str(error).partition("\n")[0]) from None
    except ValidationError as error:
        raise InvalidRequestError(describe_problems(error.errors())) from None
    except (*BAD_ARGUMENT, RecursionError) as error:
        raise InvalidRequestError(str(error)) from None


def describe_problems(problems: Any) -> str:
    """pydantic's findings, without the input that they would echo."""
    return "; ".join(f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in problems[:5])
