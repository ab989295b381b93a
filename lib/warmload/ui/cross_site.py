"""Refusing the requests that a browser sends on behalf of another site's page."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .login import has_page_key

_REFUSAL = (
    "This request came from another site's page, so it is refused. If this is the web UI's own page, reload it. "
    "To let a site in, start the web UI with --cors-allow-origins and its address."
)
_PRIVATE_ENDINGS = (".localhost", ".local", ".lan", ".internal", ".home.arpa")  # Nobody can register these.


@dataclass(frozen=True)
class AllowedOrigins:
    """The values of a web UI's `--cors-allow-origins` and `--cors-allow-origins-regex`."""

    names: str | None = None
    pattern: str | None = None

    def __contains__(self, origin: str) -> bool:
        is_named = bool(self.names and {origin, "*"} & set(self.names.split(",")))
        return is_named or bool(self.pattern and re.fullmatch(self.pattern, origin))


def refuse_other_sites(app: FastAPI, below: str, allowed: AllowedOrigins) -> None:
    """Guards the paths that contain `below`, from outside the host's CORS middleware, which would answer preflights."""
    app.user_middleware.insert(0, Middleware(_Guard, below=below, allowed=allowed))
    if app.middleware_stack is not None:  # Building it again would switch on middleware that the host has left off.
        app.middleware_stack = _Guard(app.middleware_stack, below, allowed)


@dataclass
class _Guard:
    """The middleware that answers such a request with 403."""

    app: ASGIApp
    below: str
    allowed: AllowedOrigins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.below not in scope.get("path", "") or not _is_cross_site(scope, self.allowed):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":  # Gradio 3's events.
            await send({"type": "websocket.close"})
        else:
            await JSONResponse({"detail": _REFUSAL}, 403)(scope, receive, send)


def _is_cross_site(scope: Scope, allowed: AllowedOrigins) -> bool:
    headers = Headers(scope=scope)
    if _is_link_to_the_page(scope, headers):
        return False
    origin = headers.get("Origin") or "/".join(headers.get("Referer", "").split("/")[:3])
    if origin and origin in allowed:
        return False
    if "Access-Control-Request-Method" in headers:
        return True
    if site := headers.get("Sec-Fetch-Site"):  # Browsers send it to HTTPS and loopback addresses only.
        return site not in ("same-origin", "none")
    is_browser = bool(origin) or headers.get("User-Agent", "").startswith("Mozilla/")
    if origin == "null" or (is_browser and _is_rebound(scope, headers.get("Host", ""))):
        return True
    # Another site cannot add either of these two headers, since its preflight is refused.
    hosts = [headers.get("Host", ""), *headers.get("X-Forwarded-Host", "").split(",")]
    is_ours = _address(origin.partition("://")[2]) in filter(None, map(_address, hosts)) or has_page_key(headers)
    return bool(origin) and not is_ours


def _is_link_to_the_page(scope: Scope, headers: Headers) -> bool:
    is_page = scope["path"] == "/" and scope.get("method") == "GET" and "Origin" not in headers
    return is_page and headers.get("Sec-Fetch-Dest", "document") == "document"


def _address(host: str) -> str:
    return host.strip().lower().removesuffix(":80").removesuffix(":443")


def _is_rebound(scope: Scope, host: str) -> bool:
    """Whether a public name has led straight to our loopback port, as in DNS rebinding. A proxy has its own port."""
    try:
        (address, port), named = scope.get("server") or ("", None), urlsplit(f"//{host}")
        if not ip_address(address).is_loopback or (named.port or 80) != port:
            return False
    except ValueError:
        return False
    name = named.hostname or ""
    return "." in name and not name.endswith(_PRIVATE_ENDINGS) and not re.fullmatch(r"[\d.]+", name)
