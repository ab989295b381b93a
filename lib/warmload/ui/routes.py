"""The HTTP API, and the routes below `panel` that only the page uses."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from ..manager.catalog.catalog import Model
from ..manager.errors import RefusedError, UnknownNameError
from ..manager.manager import Manager
from ..manager.report import check_of, report_of
from ..manager.roles import TITLES, parse_role
from ..manager.rows import Row
from .cross_site import AllowedOrigins, refuse_other_sites
from .login import require_login
from .sections.staging import describe_preview, staging_form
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
        return _json(
            [asdict(each) | {"verdicts": list(map(asdict, manager.advisor.on_load(each)))} for each in reports]
        )

    @router.get("/jobs")
    def jobs() -> Response:
        """What the recent jobs waited for, newest first."""
        return _json([asdict(manager.advisor.on_job(job)) for job in manager.service.jobs.reports])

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
        _add_post(router, action, partial(act, action), {"checkpoint": str}, takes_role=True)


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

    @router.get("/check")
    def check() -> Response:
        return _answer(partial(check_of, manager))

    @router.get("/staging")
    def staging() -> Response:
        return _answer(partial(staging_form, manager))

    def convert(name: str) -> str:
        return f"{manager.optimiser.start(manager.listed(name))} is being written."

    def preview(folder: str, limit: str) -> list[str]:
        return describe_preview(manager.stager.preview(folder, limit))

    def stage(folder: str, limit: str) -> str:
        count = len(manager.stager.agree(folder, limit).files)
        return "Staging is on." + f" {count} file{' is' if count == 1 else 's are'} being copied." * bool(count)

    def test_disk(index: int) -> Any:
        folders = manager.catalog.folders()
        if not 0 <= index < len(folders):
            raise UnknownNameError("There is no such folder. Give its place in the list.")
        return asdict(manager.test_disk(folders[index].path))

    of_a_checkpoint, of_staging = {"checkpoint": str}, {"folder": str, "limit": str}
    _add_post(router, "switch", manager.switch, of_a_checkpoint)
    _add_post(router, "dismiss", manager.service.log.dismiss, of_a_checkpoint)
    _add_post(router, "offer", lambda name: manager.optimiser.offer(manager.listed(name)).text, of_a_checkpoint)
    _add_post(router, "convert", convert, of_a_checkpoint)
    _add_post(router, "cancel-conversion", lambda _: manager.optimiser.cancel(), {"cancel": bool})
    _add_post(router, "test-disk", test_disk, {"folder": int})
    _add_post(router, "check", lambda _: manager.checkup.start(), {"check": bool})
    _add_post(router, "cancel-check", lambda _: manager.checkup.cancel(), {"cancel": bool})
    _add_post(router, "budget", manager.change_budget, {"budget": str})
    _add_post(router, "staging-preview", preview, of_staging)
    _add_post(router, "stage", stage, of_staging)
    _add_post(router, "unstage", lambda _: manager.stager.undo(), {"remove": bool})


def _add_post(
    router: APIRouter, path: str, action: Callable[..., Any], fields: Mapping[str, type], *, takes_role: bool = False
) -> None:
    async def endpoint(request: Request) -> Response:
        sent = await _read_body(request, fields)
        role = [_role(sent.get("role", request.query_params.get("role")))] if takes_role else []
        return await run_in_threadpool(_answer, partial(action, *(sent[field] for field in fields), *role))

    roles = {"role": {"type": "string", "enum": list(TITLES)}} if takes_role else {}
    properties = {field: {"type": "string"} for field in fields} | roles
    schema = {"type": "object", "required": list(fields), "properties": properties}
    body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    router.post(f"/{path}", name=path, openapi_extra=body)(endpoint)


def _answer(action: Callable[[], Any]) -> Response:
    try:
        return _json(action())
    except RefusedError as refusal:
        return _json({"detail": str(refusal)}, 404 if isinstance(refusal, UnknownNameError) else 409)


def _role(value: object) -> str:
    try:
        return parse_role(value)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


async def _read_body(request: Request, fields: Mapping[str, type]) -> Any:
    """By hand: the hosts' versions of pydantic disagree, and FastAPI would parse a body before the login."""
    example = {field: "a name from the list" if field == "checkpoint" else kind() for field, kind in fields.items()}
    wanted = f"Send JSON such as {json.dumps(example)}."
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, f"The Content-Type must be application/json. {wanted}")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_BODY_BYTES:
            raise HTTPException(413, f"The body is too large. {wanted}")
    try:
        sent = json.loads(body)
        if all(type(sent[field]) is kind for field, kind in fields.items()):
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
