"""The panel's HTML. Every name and message passes through `_text`."""

import html
import time
from collections.abc import Sequence

from ..timing.recorder import Recorder
from ..timing.report import LoadReport, Phase
from ..units import format_bytes, format_seconds, format_speed
from .status import Status

_SOURCES = {"disk": "Disk", "ram": "RAM"}


def render_status(status: Status) -> str:
    held = sum(nbytes for _, nbytes in status.warm)
    budget = f"{format_bytes(status.budget_bytes)}, {'automatic' if status.budget_is_automatic else 'from Settings'}"
    warm = ", ".join(f"{name} ({format_bytes(nbytes)})" for name, nbytes in status.warm) or "nothing yet"
    lines = [f'<p class="warmload-notice" role="alert">{_text(notice)}</p>' for notice in status.notices]
    lines.append(f"<p><b>Warm in RAM:</b> {_text(warm)}</p>")
    lines.append(f'<p class="warmload-quiet">The cache holds {format_bytes(held)}. Its budget is {budget}.</p>')
    lines += [f'<p class="warmload-quiet">{_text(device)}</p>' for device in status.devices]
    return f'<div class="warmload-status">{"".join(lines)}</div>'


def render_running(recorder: Recorder | None) -> str:
    if recorder is None:
        return ""
    progress = recorder.progress
    amount = f' value="{progress.done_bytes}" max="{progress.total_bytes}"' if progress and progress.total_bytes else ""
    detail = str(progress) if progress else f"working for {format_seconds(recorder.elapsed)}"
    return (
        f'<div class="warmload-running" role="status"><span>Loading <b>{_text(recorder.checkpoint)}</b>: {detail}'
        f'</span><progress aria-label="Loading"{amount}></progress></div>'
    )


def render_loads(reports: Sequence[LoadReport]) -> str:
    if not reports:
        return '<p class="warmload-quiet">No loads yet. Choose a checkpoint, and its timings appear here.</p>'
    return "".join(_load(report, is_open=report is reports[0]) for report in reports)


def _load(report: LoadReport, *, is_open: bool) -> str:
    kind = "failed" if report.error else report.source
    facts = [
        format_bytes(report.bytes_read) + " read" if report.bytes_read else "",
        format_bytes(report.bytes_loaded) if report.source == "ram" and report.bytes_loaded else "",
        report.speed,
        f"{report.precision} on {report.device}" if report.precision and not report.error else "",
        time.strftime("%H:%M:%S", time.localtime(report.started_at)),
    ]
    messages = [f'<p class="warmload-notice">{_text(report.error)}</p>'] if report.error else []
    messages += [f"<p>{_text(note)}</p>" for note in report.notes]
    return (
        f'<details class="warmload-load"{" open" * is_open}><summary>'
        f'<span class="warmload-badge warmload-{kind}">{_SOURCES.get(kind, kind.capitalize())}</span>'
        f'<b class="warmload-name">{_text(report.checkpoint)}</b><b>{format_seconds(report.seconds)}</b>'
        f'<span class="warmload-quiet">{_text(" · ".join(filter(None, facts)))}</span></summary>'
        f'{"".join(messages)}<div role="table" aria-label="Phases">'
        f"{''.join(_phase(phase, report.seconds) for phase in report.phases)}</div></details>"
    )


def _phase(phase: Phase, total_seconds: float) -> str:
    rows = [_row(phase, total_seconds, "warmload-weights" if phase.bytes else "", format_seconds(phase.seconds))]
    if phase.parts:
        rows.append('<div class="warmload-together" role="row"><span role="cell">At the same time:</span></div>')
    rows += [_row(part, total_seconds, "warmload-part", f"busy {format_seconds(part.seconds)}") for part in phase.parts]
    return "".join(rows)


def _row(phase: Phase, total_seconds: float, style: str, duration: str) -> str:
    left, width = (100 * seconds / max(total_seconds, 1e-9) for seconds in (phase.start, phase.seconds))
    pace = f"{format_bytes(phase.bytes)} at {format_speed(phase.bytes, phase.seconds)}" if phase.bytes else ""
    return (
        f'<div class="warmload-phase {style}" role="row"><span role="rowheader">{_text(phase.name)}</span>'
        f'<span class="warmload-track" role="cell"><i style="left:{left:.2f}%;width:{width:.2f}%"></i></span>'
        f'<span class="warmload-time" role="cell">{duration}</span>'
        f'<span class="warmload-quiet" role="cell">{pace}</span></div>'
    )


def _text(text: str) -> str:
    return html.escape(text.encode("utf-8", "replace").decode())
