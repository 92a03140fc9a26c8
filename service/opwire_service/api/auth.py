"""Requires the token on every route but the few that carry no data or figures."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from opwire.wire.errors import AuthenticationError
from opwire_service.api.codec import refusal

PUBLIC_PATHS = frozenset({"/health/live", "/health/ready", "/openapi.json"})


class RequireToken:
    """Middleware, so that a new route is guarded unless it is listed, and before any body."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in PUBLIC_PATHS:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        presented = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if presented and hmac.compare_digest(presented, self._token):
            return await self._app(scope, receive, send)
        error = AuthenticationError(
            f"{'the token is wrong' if presented else 'no token was sent'}; `opwire token` prints "
            "it on the server's machine. Give it to connect(), set OPWIRE_TOKEN, or send the "
            "header 'Authorization: Bearer TOKEN'."
        )
        response = refusal(headers, error)
        response.headers["www-authenticate"] = "Bearer"
        if scope["type"] == "websocket":
            return await WebSocket(scope, receive, send).send_denial_response(response)
        return await response(scope, receive, send)
