"""The page and the server of `warmload ui`."""

import socket

import gradio as gr
import uvicorn
from fastapi import FastAPI

from ...ui.cross_site import AllowedOrigins, refuse_other_sites
from ...ui.panel import add_panel, follow_in_dropdown
from ...ui.routes import add_routes
from .host import StandaloneHost

_SAMPLES_NOTICE = (
    "These files are **generated samples** of random weights, not real models. "
    "To time your own, run `warmload ui --models DIR`."
)


def make_app(host: StandaloneHost, *, has_samples: bool) -> FastAPI:
    app = FastAPI(title="Warmload", docs_url=None, redoc_url=None)
    add_routes(app, host.manager, api_accounts=[])
    refuse_other_sites(app, "/", AllowedOrigins())  # Gradio's events switch models too.
    mounted: FastAPI = gr.mount_gradio_app(app, _page(host, has_samples), path="/")
    return mounted


def serve(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])


def _page(host: StandaloneHost, has_samples: bool) -> gr.Blocks:
    def switch(name: str | None) -> None:
        if name and host.manager.catalog.find(name):  # Leaving the box also reports half-typed text.
            host.manager.switcher.request(name)

    page = gr.Blocks(title="Warmload", analytics_enabled=False)
    with page:
        gr.Markdown("# Warmload" + f"\n{_SAMPLES_NOTICE}" * has_samples)
        # A name is checked against the folder, which may be ahead of the page's list.
        dropdown = gr.Dropdown(
            [],
            label="Checkpoint",
            info=f"Loads onto {host.device}.",
            elem_id="warmload_checkpoint",
            allow_custom_value=True,
        )
        follow_in_dropdown(dropdown, host)
        add_panel("#warmload_checkpoint")
        # Gradio's queue would not outlive a restart of the server.
        dropdown.input(switch, [dropdown], api_name="switch", queue=False, show_progress="hidden")
    return page
