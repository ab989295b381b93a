"""The check of the machine: its button, its progress and its result."""

from collections.abc import Iterable, Sequence

from ...check.findings import FAIL, PASS, SKIPPED, Findings
from ...manager.checkup import Checkup
from ...manager.report import TIME_COLUMNS, time_rows
from .markup import badge, button, notice, quiet, text

_STYLES = {PASS: "warm", FAIL: "failed", SKIPPED: "cold"}
_OFFER = (
    "It loads a part of one of your models in every way that Warmload has, compares the bytes, and times the disk "
    "and the GPU. That takes up to two minutes. It sends nothing and changes nothing, and Generate stops it."
)


def render_check(checkup: Checkup) -> str:
    check, start = checkup.latest, button("Check this machine", "check", key="check")
    if check is None:
        return f'<div class="warmload-bar">{start}{quiet(_OFFER)}</div>'
    if not checkup.is_running:
        copies = button("Copy result", "report", key="result") + button("Copy as JSON", "copyCheck")
        return f'<div class="warmload-bar">{start}{copies}</div>{_result(check.findings)}'
    done, total = len(check.findings.checks), len(check.steps())
    return (
        f'<div class="warmload-bar">{button("Cancel the check", "cancelCheck", key="check")}</div>'
        f'<div class="warmload-running"><span>Check {min(done + 1, total)} of {total}: {text(checkup.step)}</span>'
        f'<progress aria-label="The check" value="{done}" max="{total}"></progress></div>'
    )


def _result(findings: Findings) -> str:
    summary = notice(findings.summary) if findings.failures else f"<p><b>{text(findings.summary)}</b></p>"
    facts = "".join(quiet(f"{name}: {fact}") for name, fact in findings.facts.items())
    times = _table(TIME_COLUMNS, ([*map(text, row)] for row in time_rows(findings))) if findings.times else ""
    rows = ([text(c.name), badge(_STYLES[c.outcome], c.outcome.title()), text(c.detail)] for c in findings.checks)
    return f'<div role="status">{summary}</div>{facts}{times}{_table(("Check", "Outcome", "Detail"), rows)}'


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f'<th scope="col">{column}</th>' for column in columns)
    body = "".join(f'<tr><th scope="row">{first}</th><td>{"</td><td>".join(rest)}</td></tr>' for first, *rest in rows)
    return f'<table class="warmload-findings"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
