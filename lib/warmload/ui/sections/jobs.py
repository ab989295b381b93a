"""What the latest job waited for, and the earlier ones that waited."""

from collections.abc import Sequence
from dataclasses import replace

from ...common.units import format_bytes, format_seconds
from ...manager.roles import TITLES
from ...timing.timeline import FileRead, JobReport
from .loads import SOURCES, render_phase, render_verdict
from .markup import badge, moment, notice, text

_EARLIER_JOBS = 8


def render_job(jobs: Sequence[JobReport]) -> str:
    if not jobs:
        return ""
    return (
        '<section aria-labelledby="warmload_job_title"><h3 id="warmload_job_title">Last job</h3>'
        f'<div class="warmload-headline">{_headline(jobs[0])}</div>{_details(jobs[0])}</section>'
    )


def render_earlier_jobs(jobs: Sequence[JobReport]) -> str:
    folds = "".join(
        f'<details class="warmload-load" data-fold="job {job.started_at}">'
        f'<summary data-key="job {job.started_at}">{_headline(job)}</summary>{_details(job)}</details>'
        for job in [job for job in jobs[1:] if job.is_notable][:_EARLIER_JOBS]
    )
    return folds and f"<p><b>Earlier jobs that waited for weights</b></p>{folds}"


def _headline(job: JobReport) -> str:
    later = sum(phase.seconds for phase in job.later_waits)
    facts = [f"{format_seconds(later)} more in mid-job" * bool(later), moment(job.started_at)]
    return (
        f"<b>{format_seconds(job.seconds)} from Generate to {'the first step' if job.has_sampled else 'its end'}</b>"
        f'<span class="warmload-quiet">{" · ".join(filter(None, facts))}</span>'
    )


def _details(job: JobReport) -> str:
    scale = max(job.seconds, *(phase.seconds for phase in (*job.phases, *job.later_waits)))
    rows = [render_phase(phase, scale) for phase in job.phases]
    if job.later_waits:
        rows.append('<div class="warmload-together" role="row"><span role="cell">After sampling began:</span></div>')
    rows += [render_phase(replace(phase, start=0), scale) for phase in job.later_waits]
    return (
        "".join([*map(notice, job.problems), *map(render_verdict, job.verdicts)])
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
