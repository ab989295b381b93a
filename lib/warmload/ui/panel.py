"""The Gradio side of the panel, in the parts that Gradio 3 and its successors share.

The panel is one piece of HTML that its script fills from our routes, so its polls stay out of Gradio's queue.
"""

import json
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.context import Context

from ..manager.host import Host
from .login import PAGE_KEY

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("server.js", "drawing.js", "message.js", "dropdown.js", "dialogs.js", "actions.js", "panel.js")
_IS_GRADIO_3 = gr.__version__.startswith("3.")


def add_panel(dropdown_selector: str) -> None:
    """Call it inside a `gr.Blocks`."""
    gr.HTML(f"<style>{_asset('panel.css')}</style>{_asset('panel.html')}", elem_id="warmload_panel")
    config = json.dumps({"dropdown": dropdown_selector, "pageKey": f"warmload-key-{PAGE_KEY}"})
    assert Context.root_block is not None
    scripts = "\n".join(map(_asset, _SCRIPTS))
    Context.root_block.load(None, **_script(f"() => {{\n{scripts}\nstartPanel({config});\n}}"))


def follow_in_dropdown(dropdown: gr.Dropdown, host: Host) -> None:
    """Adds the hidden button by which the page gives a dropdown the server's entries and selection."""

    def update() -> Any:
        if (chosen := host.chosen()) is None:
            return gr.update(choices=host.choices())
        return gr.update(choices=host.choices(), value=chosen or None)

    host.dropdown_id = dropdown._id
    button = gr.Button("Update the list", elem_id="warmload_relist", elem_classes=[f"warmload-for-{dropdown._id}"])
    updated = button.click(update, None, [dropdown], queue=False, show_progress="hidden")
    updated.then(None, **_script("() => { document.dispatchEvent(new Event('warmload-relisted')); }"))


def _script(source: str) -> dict[str, Any]:
    return {"_js" if _IS_GRADIO_3 else "js": source}


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")
