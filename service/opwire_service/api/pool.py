"""What a server does as one node of a pool: ids that name it, and draining."""

import base64
import ipaddress

from fastapi import APIRouter, Request, Response
from starlette.datastructures import Headers

from opwire.wire.errors import ForbiddenError, InvalidRequestError
from opwire.wire.messages import Status
from opwire_service.api.codec import respond
from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.openapi import described
from opwire_service.engine.tenancy import OPERATOR

router = APIRouter(tags=["health"])

# Set by deploy/haproxy/haproxy.cfg, to the node that it found named in the request, or to "any".
_POOL_HEADER = "opwire-pool"


def takes_contexts(request: Request) -> bool:
    return not (request.app.state.stopping or request.app.state.drained)


def id_suffix(request: Request) -> str:
    """The end of a new context's id, by which a pool's proxy finds this node again."""
    if _POOL_HEADER not in request.headers:
        return ""
    host, port = request.scope["server"]
    address = ipaddress.ip_address(host).packed + port.to_bytes(4, "big")
    return "." + base64.urlsafe_b64encode(address).decode().rstrip("=")


def require_routed(headers: Headers, context_id: str) -> None:
    """Refuse a call whose context the proxy missed, even if it reached the right node by luck."""
    node = context_id.partition(".")[2]
    if node and headers.get(_POOL_HEADER, node) != node:
        raise InvalidRequestError(
            "the pool did not see this call's context; put `context` within the first 60 KiB "
            "of the body, or repeat it in the URL as ?context=ID"
        )


@router.get("/health/pool", openapi_extra={"security": []})
async def ready_for_pool(request: Request, response: Response) -> dict[str, bool]:
    """As /health/ready, but with 404, which HAProxy takes for "alive, and draining"."""
    response.status_code = 200 if takes_contexts(request) else 404
    return {"ready": takes_contexts(request)}


@router.put("/v1/drain", **described(answer=Status))
async def drain(request: Request) -> Response:
    """Open no new contexts, and go on serving the open ones. For the operator."""
    return _set_drained(request, drained=True)


@router.delete("/v1/drain", **described(answer=Status))
async def undo_drain(request: Request) -> Response:
    """Open new contexts again. For the operator."""
    return _set_drained(request, drained=False)


def _set_drained(request: Request, *, drained: bool) -> Response:
    if (tenancy := tenancy_of(request)).name != OPERATOR:
        raise ForbiddenError("draining a server needs the operator's token, not a tenant's")
    request.app.state.drained = drained
    return respond(request.headers, engine_of(request).status(tenancy))
