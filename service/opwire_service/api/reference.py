"""The parts of the API's page that are written from the OpenAPI document, as HTML."""

import json
import re
from collections.abc import Iterable
from html import escape
from typing import Any

from opwire.array_api.catalog import function_list
from opwire.wire.errors import OpwireError
from opwire_service.api.calls.spellings import TENSOR_KINDS
from opwire_service.api.examples import CALLS, CONTEXT, PUBLISH, Example


def reference_parts(document: dict[str, Any], node_example: str) -> dict[str, str]:
    schemas = document["components"]["schemas"]
    calls = {key: _example(f"/v1/ops/{x.function}", x) for key, x in CALLS.items()}
    routes = (
        (f"`{method.upper()} {path}`", operation.get("description", ""))
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    )
    errors = sorted(OpwireError.__subclasses__(), key=lambda error: error.status)
    return {
        **calls,
        "publish": _example(f"/v1/contexts/{CONTEXT}/publish", PUBLISH["handle"]),
        "tensors": "".join(_fields(schemas[kind.__name__]) for kind in TENSOR_KINDS),
        "call": _fields(schemas["FunctionCall"]),
        "dtypes": _prose(", ".join(f"`{name}`" for name in schemas["DType"]["enum"])),
        "node": _to_copy(node_example),
        "routes": _terms(routes),
        "errors": _terms((f"{x.status} `{x.code}`", x.__doc__ or "") for x in errors),
        "functions": _terms((f"`{x.name}{x.signature}`", x.summary) for x in function_list().ops),
    }


def _prose(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text))


def _terms(pairs: Iterable[tuple[str, str]]) -> str:
    rows = (f"<div><dt>{_prose(term)}</dt><dd>{_prose(text)}</dd></div>" for term, text in pairs)
    return f"<dl>{''.join(rows)}</dl>"


def _fields(schema: dict[str, Any]) -> str:
    fields = (
        (f"`{name}`{' (required)' * (name in schema['required'])}", field["description"])
        for name, field in schema["properties"].items()
    )
    examples = "".join(f" `{json.dumps(x)}`" for x in schema.get("examples", ()))
    return f"<p>{_prose(schema['description'] + examples)}</p>{_terms(fields)}"


def _to_copy(text: str) -> str:
    return f'<div class="copy"><pre>{escape(text.rstrip())}</pre></div>'


def _example(path: str, example: Example) -> str:
    """The page's script puts the server's own address in place of `$OPWIRE_URL`."""
    command = (
        f'curl -sS "$OPWIRE_URL{path}" -H "Authorization: Bearer $OPWIRE_TOKEN" \\\n'
        f"  -d '{json.dumps(example.request)}'"
    )
    answer = f"<samp>{escape(json.dumps(example.answer))}</samp>"
    return f"<h3>{escape(example.summary)}</h3>{_to_copy(command)}{answer}"
