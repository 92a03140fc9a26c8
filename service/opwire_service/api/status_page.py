"""The status page. It holds no figures itself: its script asks `/v1/overview` with a token."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

router = APIRouter()


def _part(suffix: str) -> str:
    return (files("opwire_service.api") / "page" / f"status.{suffix}").read_text("utf-8")


def _by_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@cache
def _page_and_policy() -> tuple[str, str]:
    script, style = _part("js"), _part("css")
    policy = (
        f"default-src 'none'; script-src {_by_hash(script)}; style-src {_by_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return Template(_part("html")).substitute(script=script, style=style), policy


@router.get("/", include_in_schema=False)
async def status_page() -> HTMLResponse:
    """A page that asks for a token, and shows what the server is doing."""
    page, policy = _page_and_policy()
    headers = {"content-security-policy": policy, "x-content-type-options": "nosniff"}
    return HTMLResponse(page, headers=headers)
