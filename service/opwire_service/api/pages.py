"""The two public pages. Neither holds any figures, or loads anything from elsewhere."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import HTMLResponse

from opwire_service.api.reference import reference_parts

router = APIRouter(include_in_schema=False)


def _source(name: str) -> str:
    return (files("opwire_service.api") / "page" / name).read_text("utf-8")


def _by_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _page(name: str, **parts: str) -> tuple[str, int, dict[str, str]]:
    script, style = _source(f"{name}.js"), _source("style.css")
    policy = (
        f"default-src 'none'; script-src {_by_hash(script)}; style-src {_by_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    page = Template(_source(f"{name}.html")).substitute(parts, script=script, style=style)
    return page, 200, {"content-security-policy": policy, "x-content-type-options": "nosniff"}


@cache
def _status() -> tuple[str, int, dict[str, str]]:
    return _page("status")


@cache
def _docs(app: FastAPI) -> tuple[str, int, dict[str, str]]:
    return _page("docs", **reference_parts(app.openapi(), _source("example.mjs")))


@router.get("/")
async def status_page() -> HTMLResponse:
    """Asks for a token, and shows what `/v1/overview` answers to it."""
    return HTMLResponse(*_status())


@router.get("/docs")
async def docs_page(request: Request) -> HTMLResponse:
    """How to call the server over plain HTTP."""
    return HTMLResponse(*_docs(request.app))
