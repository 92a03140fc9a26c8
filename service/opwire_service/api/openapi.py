"""Describes the routes' bodies in OpenAPI. FastAPI cannot see them: the routes decode their own."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI

from opwire.wire.messages import MSGPACK, ErrorBody, Signature
from opwire_service.api.calls import spellings
from opwire_service.api.examples import MESSAGES, Example

_REFERENCE = "#/components/schemas/{name}"
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

_schemas: dict[str, Any] = dict(spellings.SCHEMAS)


def _schema(kind: type) -> dict[str, Any]:
    (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    _schemas.update(components)
    return schema


def _content(kind: type, examples: Mapping[str, Example] | None, side: str) -> dict[str, Any]:
    if kind is bytes:
        return _BYTES
    schema = {"schema": _schema(kind)}
    shown = {
        key: {"summary": x.summary, "value": getattr(x, side)}
        for key, x in (examples or {}).items()
    }
    return {"application/json": schema | ({"examples": shown} if shown else {}), MSGPACK: schema}


def described(
    body: type | None = None,
    answer: type | None = None,
    status: int = 200,
    examples: Mapping[str, Example] | None = None,
) -> Any:
    """Keyword arguments for a route that takes and returns these messages."""
    responses: dict[int | str, Any] = {
        "4XX": {"description": "A refusal", "content": _content(ErrorBody, None, "")}
    }
    if answer is not None:
        responses[status] = {"content": _content(answer, examples, "answer")}
    extra = {}
    if body is not None:
        extra["requestBody"] = {"content": _content(body, examples, "request")}
    return {"status_code": status, "responses": responses, "openapi_extra": extra}


def complete_document(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        for kind in spellings.TENSOR_KINDS:
            _schema(kind)
        _schemas["Instruction"]["prefixItems"][0] = {
            "anyOf": [_schema(Signature), {"type": "null"}]
        }
        for name, example in MESSAGES.items():
            _schemas[name]["examples"] = [example]
        components = document.setdefault("components", {})
        components["schemas"] = {**components.get("schemas", {}), **_schemas}
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document

    app.openapi = openapi  # type: ignore[method-assign]
