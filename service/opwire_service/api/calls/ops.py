"""`/v1/ops`: any public function, called by name in one request."""

import difflib
from typing import Annotated

import msgspec
from fastapi import APIRouter, Path, Request, Response

from opwire.array_api.catalog import function_list, served_functions
from opwire.wire.errors import NotFoundError
from opwire.wire.messages import FunctionList
from opwire_service.api.calls.bounds import Budget
from opwire_service.api.calls.calling import call_function, serve_call
from opwire_service.api.calls.spellings import FunctionCall, Outputs
from opwire_service.api.codec import respond
from opwire_service.api.examples import CALLS
from opwire_service.api.gate import engine_of
from opwire_service.api.openapi import described
from opwire_service.api.pool import require_routed

router = APIRouter(prefix="/v1/ops", tags=["ops"])

_NAMES_FOR_SLICING = ("slice", "getitem", "__getitem__", "index", "narrow", "select")

Name = Annotated[
    str,
    Path(
        description="A function that `GET /v1/ops` lists.",
        openapi_examples={key: {"value": example.function} for key, example in CALLS.items()},
    ),
]


@router.get("", **described(answer=FunctionList))
async def list_ops(request: Request) -> Response:
    """The functions that can be called."""
    on_cpu = list(engine_of(request).device.on_cpu)
    return respond(request.headers, FunctionList(function_list().ops, on_cpu))


@router.post("/{name}", **described(FunctionCall, Outputs, examples=CALLS))
async def call_op(request: Request, name: Name) -> Response:
    """Call a function by its dotted name, such as `nn.softmax`."""
    function = served_functions().get(name.removeprefix("opwire."))
    if function is None:
        raise NotFoundError(f"there is no function named {name[:100]!r}; {_hint(name[:100])}")

    def answer(document: object, budget: Budget) -> Response:
        call = msgspec.convert(document, FunctionCall)
        require_routed(request.headers, call.context or "")
        return call_function(request, function, call, budget)

    return await serve_call(request, answer)


def _hint(name: str) -> str:
    if name in _NAMES_FOR_SLICING:
        return 'to slice a tensor, give it an "index" such as "0, 1:3", and pass it to asarray'
    close = difflib.get_close_matches(name, served_functions(), n=1)
    return f"did you mean {close[0]}?" if close else "GET /v1/ops lists them"
