"""The tab, the routes and the pop-up messages inside a web UI."""

import html
import warnings
from collections.abc import Callable
from contextlib import suppress

import gradio as gr
from fastapi import FastAPI
from modules import shared

from ...timing.log import LoadLog
from ...ui.login import parse_accounts
from ...ui.panel import IS_GRADIO_3, add_panel
from ...ui.routes import add_routes
from ...ui.status import Status


def tabs(log: LoadLog, status: Callable[[], Status], dropdown: str) -> list[tuple[gr.Blocks, str, str]]:
    with gr.Blocks(analytics_enabled=False) as tab:
        add_panel(log, status, busy_selector=dropdown)
    return [(tab, "Warmload", "warmload")]


def add_routes_behind_login(app: FastAPI, log: LoadLog) -> None:
    add_routes(app, log, parse_accounts(shared.cmd_opts.api_auth))


def warn(message: str) -> None:
    """A pop-up, if a browser asked for this load. The host itself only prints a failure to its console."""
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Without a browser, Gradio would repeat our console line.
        gr.Warning(message if IS_GRADIO_3 else html.escape(message))  # Later versions render it as HTML.
