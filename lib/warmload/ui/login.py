"""Applying the host's login to our routes. Hosts protect each of their own routes, and no others."""

import base64
from secrets import compare_digest, token_hex

from fastapi import HTTPException, Request
from starlette.datastructures import Headers

# With `--api-auth` alone, the page is open to all and has no login to send. This opens its own routes.
PAGE_KEY = token_hex(16)


def parse_accounts(flag: str | None) -> list[str]:
    """The `user:password` pairs of `--api-auth`."""
    return flag.split(",") if flag else []


def require_login(request: Request, api_accounts: list[str], *, takes_page_key: bool) -> None:
    """If the host has either kind of login, the request must carry one that it has."""
    has_page_login = getattr(request.app, "auth", None) is not None
    if not api_accounts and not has_page_login:
        return
    is_from_page = _has_page_login(request) if has_page_login else takes_page_key and has_page_key(request.headers)
    if is_from_page or _has_api_login(request, api_accounts):
        return
    if "X-Warmload-Page" in request.headers:  # A challenge would open the browser's own dialogue at each poll.
        raise HTTPException(401, "The web UI has restarted or logged you out. Reload the page.")
    raise HTTPException(401, "Log in to the web UI first.", {"WWW-Authenticate": "Basic"} if api_accounts else None)


def _has_api_login(request: Request, accounts: list[str]) -> bool:
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    try:
        offered = base64.b64decode(encoded)
    except ValueError:
        return False
    return scheme.lower() == "basic" and any(compare_digest(offered, account.encode()) for account in accounts)


def has_page_key(headers: Headers) -> bool:
    return compare_digest(headers.get("X-Warmload-Page", "").encode(), PAGE_KEY.encode())


def _has_page_login(request: Request) -> bool:
    # Gradio's versions name the cookie differently, always with this beginning.
    tokens = (value for name, value in request.cookies.items() if name.startswith("access-token"))
    return any(token in request.app.tokens for token in tokens)
