"""What the corner of every tab shows: progress, and loads that have failed."""

from collections.abc import Sequence

from ...common.units import format_seconds
from ...timing.recorder import Recorder
from ...timing.report import LoadReport
from .markup import button, file_name, text


def render_running(
    recorder: Recorder, doing: str = "Loading", *, is_waiting: bool = False, then: str | None = None
) -> str:
    progress = recorder.progress
    amount = f' value="{progress.done_bytes}" max="{progress.total_bytes}"' if progress and progress.total_bytes else ""
    detail = str(progress) if progress else f"working for {format_seconds(recorder.elapsed)}"
    if is_waiting:
        detail = "paused while the web UI needs the disk"
    following = f"<span>Next: {file_name(then)}</span>" if then else ""
    return (
        f'<div class="warmload-running"><span>{doing} <b>{text(recorder.checkpoint)}</b>: {detail}'
        f'</span><progress aria-label="{doing}"{amount}></progress>{following}</div>'
    )


def render_alerts(failures: Sequence[LoadReport]) -> str:
    return "".join(map(_alert, failures))


def _alert(report: LoadReport) -> str:
    error = report.error or ""
    is_named = error.startswith(report.checkpoint)
    title = "Not loaded:" if is_named else f"{file_name(report.checkpoint)} was not loaded."
    return (
        f'<div class="warmload-alert" data-key="{report.started_at}"><p><b>{title}</b> {text(error)}</p>'
        f"{button('Dismiss', 'dismiss', report.checkpoint)}</div>"
    )
