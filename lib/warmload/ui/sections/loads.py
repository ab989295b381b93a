"""The history of loads: their waterfalls and the plot."""

from collections.abc import Callable, Sequence

from ...common.units import format_bytes, format_seconds, format_speed
from ...timing.history import hit_rate
from ...timing.report import LoadReport, Phase
from ...timing.verdicts import Verdict
from .markup import badge, button, moment, notice, quiet, text
from .verdicts import render_verdict

LOADS_A_PAGE = 8
_PLOTTED_LOADS = 60
SOURCES = {"disk": "Disk", "staged": "Staged", "ram": "RAM"}


def render_history(reports: Sequence[LoadReport], count: int, judge: Callable[[LoadReport], list[Verdict]]) -> str:
    if not reports:
        return quiet("Nothing yet.")
    hits, loads = hit_rate(reports)
    rate = f"<p><b>{hits / loads:.0%}</b> from RAM: {hits} of the last {loads} loads.</p>" if loads else ""
    more = button("Show more loads", "more") if len(reports) > count else ""
    folds = "".join(
        f'<details class="warmload-load" data-key="load {report.started_at}">'
        f"<summary>{_headline(report)}</summary>{render_load(report, judge(report))}</details>"
        for report in reports[:count]
    )
    return f"<div>{rate}{_plot(reports)}</div>{folds}{more}"


def _outcome(report: LoadReport) -> tuple[str, str]:
    return ("failed", "Failed") if report.error else (report.source, SOURCES.get(report.source, report.source))


def _headline(report: LoadReport) -> str:
    facts = [
        format_bytes(report.bytes_read) + " read" if report.bytes_read else "",
        format_bytes(report.bytes_loaded) if report.source == "ram" and report.bytes_loaded else "",
        report.speed,
        f"{report.precision} on {report.device}" if report.precision and not report.error else "",
        moment(report.started_at),
    ]
    return (
        f'{badge(*_outcome(report))}<b class="warmload-name">{text(report.checkpoint)}</b>'
        f"<b>{format_seconds(report.seconds)}</b>"
        f'<span class="warmload-quiet">{text(" · ".join(filter(None, facts)))}</span>'
    )


def _plot(reports: Sequence[LoadReport]) -> str:
    plotted = [report for report in reports if not report.error][:_PLOTTED_LOADS][::-1]
    if len(plotted) < 2:
        return ""
    longest = max(1e-9, *(report.seconds for report in plotted))
    bars = "".join(
        f'<i class="warmload-{text(report.source)}" style="height:{100 * report.seconds / longest:.1f}%" '
        f'title="{text(report.checkpoint)}: {format_seconds(report.seconds)} from {text(_outcome(report)[1])}"></i>'
        for report in plotted
    )
    key = "".join(badge(*each) for each in SOURCES.items() if any(report.source == each[0] for report in plotted))
    caption = f"The times of the last {len(plotted)} loads, oldest first. The longest took {format_seconds(longest)}."
    return (
        f'<div class="warmload-plot" role="img" aria-label="{caption}">{bars}</div>'
        f'<p class="warmload-key">{key}'
        f'<span class="warmload-quiet">{caption}</span></p>'
    )


def render_load(report: LoadReport, verdicts: Sequence[Verdict]) -> str:
    remarks = [notice(report.error) if report.error else "", *map(render_verdict, verdicts), *map(quiet, report.notes)]
    phases = "".join(render_phase(phase, report.seconds) for phase in report.phases)
    return f'{"".join(remarks)}<div role="table" aria-label="Phases">{phases}</div>'


def render_phase(phase: Phase, total_seconds: float) -> str:
    end = phase.start + phase.seconds
    rows = [_row(phase, end, total_seconds, f"warmload-kind-{text(phase.kind)}", format_seconds(phase.seconds))]
    if phase.parts:
        rows.append('<div class="warmload-together" role="row"><span role="cell">At the same time:</span></div>')
    for part in phase.parts:
        rows.append(_row(part, end, total_seconds, "warmload-part", f"busy {format_seconds(part.seconds)}"))
    return "".join(rows)


def _row(phase: Phase, end: float, total_seconds: float, style: str, duration: str) -> str:
    """The bar reaches to `end`. Its stripes are as wide as the share of that time for which the work was busy."""
    left, width = (100 * seconds / max(total_seconds, 1e-9) for seconds in (phase.start, end - phase.start))
    busy = min(1, phase.seconds / max(end - phase.start, 1e-9))
    bar = f'<i style="left:min({left:.2f}%,100% - 2px);width:{width:.2f}%;--busy:{busy:.2f}"></i>'
    pace = f"{format_bytes(phase.bytes)} at {format_speed(phase.bytes, phase.seconds)}" if phase.bytes else ""
    return (
        f'<div class="warmload-phase {style}" role="row"><span role="rowheader">{text(phase.name)}</span>'
        f'<span class="warmload-track" role="cell">{bar}</span>'
        f'<span class="warmload-time" role="cell">{duration}</span>'
        f'<span class="warmload-quiet" role="cell">{pace}</span></div>'
    )
