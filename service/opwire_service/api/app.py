"""The FastAPI application."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

import opwire
from opwire.wire.errors import InvalidRequestError, NotFoundError, OpwireError
from opwire.wire.messages import Status
from opwire_service.api import (
    context_list,
    contexts,
    metrics,
    overview,
    pages,
    pool,
    published,
    socket,
    transfers,
)
from opwire_service.api.calls import handles, ops
from opwire_service.api.codec import refusal, respond
from opwire_service.api.gate import Gate, engine_of, tenancy_of
from opwire_service.api.openapi import complete_document, described
from opwire_service.api.rings import Rings
from opwire_service.directory import Directory
from opwire_service.engine.engine import Engine

health = APIRouter(tags=["health"])


@health.get("/health/live", openapi_extra={"security": []})
async def live() -> dict[str, bool]:
    """Whether the process answers."""
    return {"live": True}


@health.get("/health/ready", openapi_extra={"security": []})
async def ready(request: Request, response: Response) -> dict[str, bool]:
    """Whether it opens new contexts: 503 once it is drained, or has begun to stop."""
    response.status_code = 200 if pool.takes_contexts(request) else 503
    return {"ready": pool.takes_contexts(request)}


@health.get("/v1/status", **described(answer=Status))
async def status(request: Request) -> Response:
    """What the server is, and how busy."""
    return respond(request.headers, engine_of(request).status(tenancy_of(request)))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, OpwireError):
        return refusal(request.headers, error)
    if isinstance(error, RequestValidationError):
        # pydantic's findings, without the input that they would echo.
        found = (f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors()[:5])
        return refusal(request.headers, InvalidRequestError("; ".join(found)))
    if not isinstance(error, HTTPException):  # the server logs it after this
        return refusal(request.headers, OpwireError("the server failed; its log has the cause"))
    kind = NotFoundError if error.status_code == NotFoundError.status else InvalidRequestError
    message = f"{error.detail}; /docs lists the routes"
    response = refusal(request.headers, kind(message), error.status_code)
    response.headers.update(error.headers or {})
    return response


def create_app(engine: Engine, directory: Directory, origins: Sequence[str]) -> FastAPI:
    app = FastAPI(
        title="opwire",
        description="Tensor operators as a service. The page /docs has calls to copy.",
        version=opwire.__version__,
        # These pages load scripts from a CDN, and the hooks would export users' error text.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(
            (OpwireError, RequestValidationError, HTTPException, Exception), _refuse
        ),
    )
    app.state.engine = engine
    app.state.rings = Rings(directory)
    app.state.stopping = app.state.drained = False
    app.state.census_turns = defaultdict(asyncio.Lock)
    for routes in (ops, handles, context_list, contexts, socket, transfers, published):
        app.include_router(routes.router)
    for routes in (metrics, overview, pages):
        app.include_router(routes.router)
    app.include_router(health)
    app.include_router(pool.router)
    app.add_middleware(Gate, directory=directory, origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    complete_document(app)
    return app
