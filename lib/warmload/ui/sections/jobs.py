"""The timelines of jobs."""

from collections.abc import Sequence
from dataclasses import replace

from ...common.units import format_bytes, format_seconds
from ...manager.roles import TITLES
from ...timing.timeline import FileRead, JobReport
from ...timing.verdicts import Verdict
from .loads import SOURCES, render_phase
from .markup import badge, moment, notice, text
from .verdicts import render_verdict


def render_jobs(jobs: Sequence[JobReport]) -> str:
    folds = "".join(
        f'<details class="warmload-load" data-key="job {job.started_at}">'
        f"<summary>{_headline(job)}</summary>{render_job(job, job.verdicts)}</details>"
        for job in jobs
    )
    return folds and f"<p><b>The last job, and earlier ones that waited for weights</b></p>{folds}"


def _headline(job: JobReport) -> str:
    later = sum(phase.seconds for phase in job.later_waits)
    files = ", ".join(file.name for file in job.files[:3]) + ", …" * (len(job.files) > 3)
    facts = [f"{format_seconds(later)} more in mid-job" * bool(later), text(files), moment(job.started_at)]
    return (
        f"<b>{format_seconds(job.seconds)} from Generate to {'the first step' if job.has_sampled else 'its end'}</b>"
        f'<span class="warmload-quiet">{" · ".join(filter(None, facts))}</span>'
    )


def render_job(job: JobReport, verdicts: Sequence[Verdict]) -> str:
    scale = max(job.seconds, *(phase.seconds for phase in (*job.phases, *job.later_waits)))
    rows = [render_phase(phase, scale) for phase in job.phases]
    if job.later_waits:
        rows.append('<div class="warmload-together" role="row"><span role="cell">After sampling began:</span></div>')
    rows += [render_phase(replace(phase, start=0), scale) for phase in job.later_waits]
    return (
        "".join([*map(notice, job.problems), *map(render_verdict, verdicts)])
        + f'<div role="table" aria-label="The job\'s phases">{"".join(rows)}</div>'
        + "".join(map(_file, job.files))
    )


def _file(file: FileRead) -> str:
    facts = [TITLES[file.role], f"{format_bytes(file.bytes_read)} read" * bool(file.bytes_read)]
    return (
        f'<p class="warmload-key">{badge(file.source, SOURCES[file.source])}'
        f'<span class="warmload-name">{text(file.name)}</span><span class="warmload-quiet">'
        f"{' · '.join(filter(None, facts))} · a wait of {format_seconds(file.seconds)}</span></p>"
    )
