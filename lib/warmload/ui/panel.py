"""The Gradio side of the panel, in the parts that Gradio 3 and its successors share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.context import Context

from ..timing.log import LoadLog
from .render import render_loads, render_running, render_status
from .status import Status

_HERE = Path(__file__).parent
IS_GRADIO_3 = gr.__version__.startswith("3.")


def add_panel(log: LoadLog, status: Callable[[], Status], busy_selector: str) -> None:
    """Call it inside a `gr.Blocks`. `busy_selector` finds the control that shows a spinner during a load.

    The page polls by pressing a hidden button: Gradio 3 has no timer, and its events carry the login.
    """
    with gr.Column(elem_id="warmload_panel"):
        gr.HTML(f"<style>{(_HERE / 'panel.css').read_text('utf-8')}</style>", elem_id="warmload_style")
        summary = gr.HTML(elem_id="warmload_status")
        running = gr.HTML(elem_id="warmload_running")
        loads = gr.HTML(elem_id="warmload_loads")
        poll = gr.Button("Refresh", elem_id="warmload_poll")
    shown = gr.State(None)

    def refresh(shown_version: str | None) -> tuple[Any, ...]:
        recorder, reports = log.running or log.reading_ahead, log.reports
        version = str([(report.started_at, report.seconds) for report in reports[:2]])
        # Sending the list again would close what the user has opened.
        history = gr.update() if version == shown_version else render_loads(reports)
        return render_status(status()), render_running(recorder), history, version

    # Outside the queue, where it would wait for the very load that it is to show.
    poll.click(refresh, [shown], [summary, running, loads, shown], queue=False, show_progress="hidden")
    script = (_HERE / "panel.js").read_text("utf-8")
    start: dict[str, Any] = {
        "_js" if IS_GRADIO_3 else "js": f"() => {{\n{script}\nstartWarmloadPanel({json.dumps(busy_selector)});\n}}"
    }
    assert Context.root_block is not None
    Context.root_block.load(None, **start)
