"""The HTTP API."""

import json
from dataclasses import asdict

from fastapi import FastAPI, Request, Response

from ..timing.log import LoadLog
from .login import require_login

PREFIX = "/warmload/v1"


def add_routes(app: FastAPI, log: LoadLog, api_accounts: list[str]) -> None:
    def loads(request: Request) -> Response:
        """The recent checkpoint loads, newest first."""
        require_login(request, api_accounts)
        # ASCII escapes carry even a file name that is not valid Unicode.
        return Response(json.dumps([asdict(report) for report in log.reports]), media_type="application/json")

    app.add_api_route(f"{PREFIX}/loads", loads, methods=["GET"], tags=["Warmload"])
