"""Describes the routes' bodies in OpenAPI. FastAPI cannot see them: the routes decode their own."""

from typing import Any

import msgspec
from fastapi import FastAPI
from pydantic import BaseModel

from opwire.wire.messages import MSGPACK, ErrorBody, Signature

_REFERENCE = "#/components/schemas/{name}"
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

_schemas: dict[str, Any] = {}


def _content(kind: type) -> dict[str, Any]:
    if kind is bytes:
        return _BYTES
    if issubclass(kind, BaseModel):
        schema = kind.model_json_schema()
    else:
        (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
        _schemas.update(components)
    return {"application/json": {"schema": schema}, MSGPACK: {"schema": schema}}


def described(body: type | None = None, answer: type | None = None, status: int = 200) -> Any:
    """Keyword arguments for a route that takes and returns these messages."""
    responses: dict[int | str, Any] = {
        "4XX": {"description": "A refusal", "content": _content(ErrorBody)}
    }
    if answer is not None:
        responses[status] = {"content": _content(answer)}
    extra = {} if body is None else {"requestBody": {"content": _content(body)}}
    return {"status_code": status, "responses": responses, "openapi_extra": extra}


def complete_document(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        signature = _content(Signature)[MSGPACK]["schema"]
        _schemas["Instruction"]["prefixItems"][0] = signature
        components = document.setdefault("components", {})
        components["schemas"] = {**components.get("schemas", {}), **_schemas}
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document

    app.openapi = openapi  # type: ignore[method-assign]
