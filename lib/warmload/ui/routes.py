"""The HTTP API, and the routes below `panel` that only the page uses."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from ..manager.catalog.catalog import Model
from ..manager.errors import RefusedError, UnknownNameError
from ..manager.manager import Manager
from ..manager.report import report_of
from ..manager.roles import TITLES, parse_role
from ..manager.rows import Row
from ..timing.verdicts import verdicts_on
from .cross_site import AllowedOrigins, refuse_other_sites
from .login import require_login
from .view import Query, view

PREFIX = "/warmload/v1"

_LARGEST_BODY_BYTES = 64_000
_SECONDS_FOR_FIRST_SCAN = 5


def add_routes(app: FastAPI, manager: Manager, api_accounts: list[str], origins: AllowedOrigins | None = None) -> None:
    refuse_other_sites(app, PREFIX, origins or AllowedOrigins())
    public = _router(PREFIX, api_accounts, is_public=True)
    for_panel = _router(f"{PREFIX}/panel", api_accounts, is_public=False)
    _add_public(public, manager)
    _add_for_panel(for_panel, manager)
    for router in (public, for_panel):
        _add_actions(router, manager)
        app.include_router(router)


def _router(prefix: str, api_accounts: list[str], *, is_public: bool) -> APIRouter:
    def login(request: Request) -> None:
        require_login(request, api_accounts, takes_page_key=not is_public)

    return APIRouter(prefix=prefix, tags=["Warmload"], dependencies=[Depends(login)], include_in_schema=is_public)


def _add_public(router: APIRouter, manager: Manager) -> None:
    @router.get("/loads")
    def loads() -> Response:
        """The recent checkpoint loads, newest first."""
        reports = manager.service.log.reports
        return _json([asdict(each) | {"verdicts": list(map(asdict, verdicts_on(each, reports)))} for each in reports])

    @router.get("/jobs")
    def jobs() -> Response:
        """What the recent jobs waited for, newest first."""
        return _json(list(map(asdict, manager.service.jobs.reports)))

    @router.get("/models")
    def models(role: str = "") -> Response:
        """The checkpoints, or the files of another role, by name."""
        library = manager.library(_role(role))
        library.catalog.wait_until_known(_SECONDS_FOR_FIRST_SCAN)
        return _json(list(map(_fields, library.rows())))


def _add_actions(router: APIRouter, manager: Manager) -> None:
    def act(action: str, name: str, role: str) -> Any:
        library = manager.library(role)
        model: Model | None = getattr(library, action)(name)
        return _fields(library.rows([model])[0]) if model else {"name": name, "pinned": False}

    for action in ("preload", "pin", "unpin", "evict"):
        _add_post(router, action, "checkpoint", str, partial(act, action), takes_role=True)


def _add_for_panel(router: APIRouter, manager: Manager) -> None:
    @router.get("")
    def panel(request: Request) -> Response:
        try:
            query = Query.parse(request.query_params)
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        return _json(view(manager, query))

    @router.get("/report")
    def report() -> Response:
        return _json(report_of(manager))

    def choice(name: str) -> str:
        if (found := manager.host.choice_for(manager.usable(name))) is None:
            raise RefusedError(f"The web UI does not list {name} yet. It will when the running job has ended.")
        return found

    def test_disk(index: int) -> Any:
        folders = manager.catalog.folders()
        if not 0 <= index < len(folders):
            raise UnknownNameError("There is no such folder. Give its place in the list.")
        return asdict(manager.test_disk(folders[index].path))

    _add_post(router, "choice", "checkpoint", str, choice)
    _add_post(router, "offer", "checkpoint", str, lambda name: manager.optimiser.offer(manager.listed(name)).text)
    _add_post(router, "convert", "checkpoint", str, lambda name: manager.optimiser.start(manager.listed(name)))
    _add_post(router, "cancel-conversion", "cancel", bool, lambda _: manager.optimiser.cancel())
    _add_post(router, "test-disk", "folder", int, test_disk)


def _add_post(
    router: APIRouter, path: str, field: str, kind: type, action: Callable[..., Any], *, takes_role: bool = False
) -> None:
    async def endpoint(request: Request) -> Response:
        sent = await _read_body(request, field, kind)
        role = [_role(sent.get("role", request.query_params.get("role")))] if takes_role else []
        try:
            return _json(await run_in_threadpool(action, sent[field], *role))
        except RefusedError as refusal:
            return _json({"detail": str(refusal)}, 404 if isinstance(refusal, UnknownNameError) else 409)

    roles = {"role": {"type": "string", "enum": list(TITLES)}} if takes_role else {}
    schema = {"type": "object", "required": [field], "properties": {field: {"type": "string"}, **roles}}
    body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    router.post(f"/{path}", name=path, openapi_extra=body)(endpoint)


def _role(value: object) -> str:
    try:
        return parse_role(value)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


async def _read_body(request: Request, field: str, kind: type) -> Any:
    """By hand: the hosts' versions of pydantic disagree, and FastAPI would parse a body before the login."""
    wanted = f'Send JSON such as {{"{field}": {json.dumps("a name from the list" if kind is str else kind())}}}.'
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, f"The Content-Type must be application/json. {wanted}")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_BODY_BYTES:
            raise HTTPException(413, f"The body is too large. {wanted}")
    try:
        if type((sent := json.loads(body))[field]) is kind:
            return sent
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise HTTPException(422, wanted)


def _fields(row: Row) -> dict[str, Any]:
    """`asdict` would be slow for thousands of rows."""
    return vars(row) | {"modules": list(map(vars, row.modules))}


def _json(value: Any, status: int = 200) -> Response:
    # ASCII escapes carry even a file name that is not valid Unicode.
    return Response(json.dumps(value), status, {"Cache-Control": "no-store"}, "application/json")
