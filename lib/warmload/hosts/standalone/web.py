"""The page and the server of `warmload ui`."""

import socket
from contextlib import suppress
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI

from ...ui.panel import add_panel
from ...ui.routes import add_routes
from .host import StandaloneHost

_SAMPLES_NOTICE = (
    "These files are **generated samples** of random weights, not real models. "
    "To time your own, run `warmload ui --models DIR`."
)


def make_app(host: StandaloneHost, *, has_samples: bool) -> FastAPI:
    app = FastAPI(title="Warmload", docs_url=None, redoc_url=None)
    add_routes(app, host.service.log, api_accounts=[])
    mounted: FastAPI = gr.mount_gradio_app(app, _page(host, has_samples), path="/")
    return mounted


def serve(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])


def _page(host: StandaloneHost, has_samples: bool) -> gr.Blocks:
    def switch(name: str | None) -> Any:
        if name:
            with suppress(Exception):  # The panel and the console show it, as a failed load.
                host.switch(name)
        return gr.update(value=host.active)

    def relist() -> Any:
        names = host.names()
        hint = f"Loads onto {host.device}." if names else "The folder has no .safetensors files."
        return gr.update(choices=names, value=host.active if host.active in names else None, info=hint)

    page = gr.Blocks(title="Warmload", analytics_enabled=False)
    with page:
        gr.Markdown("# Warmload" + f"\n{_SAMPLES_NOTICE}" * has_samples)
        with gr.Row(equal_height=True):
            dropdown = gr.Dropdown(host.names(), value=None, label="Checkpoint", elem_id="warmload_checkpoint", scale=8)
            refresh = gr.Button("Refresh list", scale=1)
        add_panel(host.service.log, host.service.status, busy_selector="#warmload_checkpoint")
        dropdown.input(switch, [dropdown], [dropdown], api_name="switch")
        refresh.click(relist, None, [dropdown])
        page.load(relist, None, [dropdown])
    return page
