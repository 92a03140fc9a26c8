"""Decides who a request is from, and whether it may come in."""

import logging
from collections import Counter
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from opwire.wire.errors import AuthenticationError, BusyError, ForbiddenError, OpwireError
from opwire_service.api.codec import refusal
from opwire_service.directory import Directory
from opwire_service.engine.engine import Engine
from opwire_service.engine.tenancy import Tenancy

log = logging.getLogger("opwire")

# These carry no data and no figures.
PUBLIC_PATHS = frozenset(
    {"/", "/docs", "/openapi.json", "/health/live", "/health/ready", "/health/pool"}
)

# Each context may hold a WebSocket and a request; these are for everything else.
_SPARE_CONNECTIONS = 64


def engine_of(connection: HTTPConnection) -> Engine:
    engine: Engine = connection.app.state.engine
    return engine


def tenancy_of(connection: HTTPConnection) -> Tenancy:
    tenancy: Tenancy = connection.scope["tenancy"]
    return tenancy


class Gate:
    """Middleware, so that a new route is guarded unless it is listed, and before any body."""

    def __init__(self, app: ASGIApp, directory: Directory, origins: Collection[str]) -> None:
        self._app = app
        self._directory = directory
        self._origins = origins
        self._under_way: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in PUBLIC_PATHS:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            tenancy = scope["tenancy"] = self._admit(headers)
        except OpwireError as error:
            peer = (scope.get("client") or ["unknown"])[0]
            log.info("request refused", extra={"code": error.code, "peer": peer})
            response = refusal(headers, error)
            if isinstance(error, AuthenticationError):
                response.headers["www-authenticate"] = "Bearer"
            if scope["type"] == "websocket":
                return await WebSocket(scope, receive, send).send_denial_response(response)
            return await response(scope, receive, send)
        self._under_way[tenancy.name] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._under_way[tenancy.name] -= 1

    def _admit(self, headers: Headers) -> Tenancy:
        origin = headers.get("origin", "").lower()
        own = origin.partition("://")[2] == headers.get("host", "").lower()
        if origin and not own and origin not in self._origins:
            raise ForbiddenError("this web page's origin is not one that --allow-origin lists")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        token = given.strip() if scheme.lower() == "bearer" else ""
        if (tenancy := self._directory.authenticate(token)) is None:
            raise AuthenticationError(
                f"{'the token is wrong or revoked' if token else 'no token was sent'}; `opwire "
                "token` prints one on the server's machine. Give it to connect(), set "
                "OPWIRE_TOKEN, or send the header 'Authorization: Bearer TOKEN'. The page /docs "
                "describes the API."
            )
        most = 2 * tenancy.limits.contexts + _SPARE_CONNECTIONS
        if self._under_way[tenancy.name] >= most:
            raise BusyError(f"{most} requests and sockets are open already")
        return tenancy
