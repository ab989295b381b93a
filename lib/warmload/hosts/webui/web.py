"""The tab and the routes inside a web UI."""

import importlib
from typing import Any

import gradio as gr
from fastapi import FastAPI
from gradio.context import Context
from modules import script_callbacks, shared

from ...manager.manager import Manager
from ...ui.cross_site import AllowedOrigins
from ...ui.login import parse_accounts
from ...ui.panel import add_panel, follow_in_dropdown
from ...ui.routes import add_routes


def register(manager: Manager, dropdown_selector: str) -> None:
    """For one start of the page. Reload UI clears the callbacks."""
    has_dropdown = False

    def tabs() -> list[tuple[gr.Blocks, str, str]]:
        with gr.Blocks(analytics_enabled=False) as tab:
            add_panel(dropdown_selector)
        return [(tab, "Warmload", "warmload")]

    def after_component(component: Any, **kwargs: Any) -> None:
        nonlocal has_dropdown  # Gradio 4 makes the component again for each update.
        if not has_dropdown and Context.root_block is not None and _is_checkpoint_dropdown(component):
            has_dropdown = True
            follow_in_dropdown(component, manager.host)

    def app_started(demo: Any, app: FastAPI) -> None:
        manager.start()
        flags = vars(shared.cmd_opts)
        origins = AllowedOrigins(flags.get("cors_allow_origins"), flags.get("cors_allow_origins_regex"))
        add_routes(app, manager, [*parse_accounts(shared.cmd_opts.api_auth), *_accounts_without_a_page()], origins)

    script_callbacks.on_ui_tabs(tabs)
    script_callbacks.on_after_component(after_component)
    script_callbacks.on_app_started(app_started)


def _accounts_without_a_page() -> list[str]:
    """With `--nowebui` there is no page to log in to, so its accounts serve as Basic logins."""
    flags = vars(shared.cmd_opts)
    if not flags.get("nowebui") or not (flags.get("gradio_auth") or flags.get("gradio_auth_path")):
        return []
    return list(map(":".join, importlib.import_module("modules.initialize_util").get_gradio_auth_creds()))


def _is_checkpoint_dropdown(component: Any) -> bool:
    if not isinstance(component, gr.Dropdown) or component.multiselect:
        return False
    return component.elem_id == "setting_sd_model_checkpoint" or "model_selection" in (component.elem_classes or ())
