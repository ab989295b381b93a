"""Answering an API client with the cause of a refusal, which the host would only print to its console."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, HTTPException
from fastapi.routing import APIRoute

from ...common.errors import CheckpointError
from ...timing.log import explain
from ..patches import Function
from . import settings
from .list_changes import LIST_CHANGES

Options = dict[str, Any]

_CHANGING_A_SETTING = "changing setting"  # How the host's `Options.set` begins its report.


class Refusal(HTTPException):
    """A refused load, as an HTTP error. The hosts' handlers answer with its `detail`, its text, or both."""

    def __init__(self, cause: str) -> None:
        super().__init__(500, cause)

    def __str__(self) -> str:
        return str(self.detail)


class ApiClient(threading.local):
    """The API request that this thread is serving, if any."""

    posted: Options | None = None  # The options that it is setting.
    refusal: str | None = None  # The first that the host has swallowed.
    _is_waiting = False

    def tell(self, cause: str) -> None:
        if self._is_waiting and self.refusal is None:
            self.refusal = cause

    def display(self, original: Function, e: Exception, task: object, **kwargs: Any) -> Any:
        """Stands in for `errors.display`, which the host calls before it goes on with another option or cell."""
        text = str(task)
        if text.startswith(_CHANGING_A_SETTING) if self.posted is not None else _is_refusal(e) and "xyz" in text:
            self.tell(explain(e))
        return original(e, task, **kwargs)

    @contextmanager
    def waiting(self, posted: Options | None) -> Iterator[None]:
        self._is_waiting, self.posted, self.refusal = True, posted, None
        try:
            yield
        except Exception as error:
            if self.refusal is None and not _is_refusal(error):
                raise
            self.tell(explain(error))
        finally:
            refusal = self.refusal
            self._is_waiting, self.posted, self.refusal = False, None, None
        if refusal is not None:
            raise Refusal(refusal)


CLIENT = ApiClient()


def mark_as_failed_load(error: BaseException) -> None:
    """It may be of any type, since the host's own code takes part in a load."""
    vars(error)["warmload_failed_load"] = True


def wrap_routes(app: FastAPI, set_options: Callable[[Function, Options], Any]) -> None:
    """On the app, since importing the host's API module early would hide extensions' options from its clients."""

    def post_options(original: Function, req: Options) -> Any:
        with CLIENT.waiting(req):
            return set_options(original, req)

    handlers: dict[tuple[str, str], Function] = {
        ("POST", "/sdapi/v1/txt2img"): _post_job,
        ("POST", "/sdapi/v1/img2img"): _post_job,
        ("POST", "/sdapi/v1/options"): post_options,
        ("GET", "/sdapi/v1/sd-models"): LIST_CHANGES.read,
    }
    for route in (route for route in app.routes if isinstance(route, APIRoute)):
        for (method, path), handler in handlers.items():
            if route.path == path and method in (route.methods or ()):
                route.endpoint = route.dependant.call = _wrapped(route.endpoint, handler)


def _wrapped(endpoint: Function, handler: Function) -> Function:
    @functools.wraps(endpoint)
    def wrapper(**arguments: Any) -> Any:
        return handler(endpoint, **arguments) if settings.is_enabled() else endpoint(**arguments)

    return wrapper


def _post_job(original: Function, **arguments: Any) -> Any:
    with CLIENT.waiting(None):
        return original(**arguments)


def _is_refusal(error: BaseException) -> bool:
    return isinstance(error, CheckpointError) or "warmload_failed_load" in vars(error)
