"""The top of the tab: the last wait, where its time went, and the one thing to do about it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...common.units import format_seconds
from ...manager.manager import Manager
from ...timing import report as kinds
from ...timing import timeline
from ...timing.report import LoadReport, Phase
from ...timing.timeline import JobReport
from ...timing.verdicts import WORTH_SECONDS, Verdict
from .jobs import render_job
from .loads import SOURCES, render_load
from .markup import badge, file_name, moment, notice, quiet, text
from .verdicts import render_remedy

_FIRST_VISIT = (
    "Nothing has been loaded yet. After a switch of checkpoint or a Generate, this shows how long you waited, "
    "where the time went, where the weights came from, and what would shorten it."
)
_SHARES = {  # By kind of phase, its words and its colour.
    kinds.READ: ("Reading", 0),
    kinds.COPY: ("Copying from RAM", 1),
    kinds.BUILD: ("Building the model", 3),
    kinds.HASH: ("Hashing", 5),
    kinds.HOST: ("The web UI's steps", 4),
    kinds.EXTENSION: ("Extensions", 7),
    timeline.QUEUE: ("In the queue", 8),
    timeline.MERGE: ("Merging LoRAs", 2),
    timeline.MOVE: ("Moving weights", 9),
    timeline.ENCODE: ("Encoding the prompt", 10),
}
_OTHER = ("Other", 6)
_SHARE_FOR_A_LABEL = 0.15
_LEAST_SHARE = 0.01
_NAMED_FILES = 4


def render_wait(manager: Manager) -> str:
    jobs, loads = manager.service.jobs.reports, manager.service.log.reports
    load = next((load for load in loads if not load.error), None)
    job = next((job for job in jobs if job.is_notable), None) or (jobs[0] if jobs and load is None else None)
    if job is not None:
        own = _loads_of(job, loads)
        if load is None or load in own or load.started_at < job.started_at:
            return _of_job(manager, manager.advisor.on_job(job), own)
    return quiet(_FIRST_VISIT) if load is None else _of_load(manager, load)


def _of_load(manager: Manager, load: LoadReport) -> str:
    headline = _headline(load.seconds, "to load", load.started_at, [_checkpoint(manager, load)])
    return _summary(manager, headline + _shares(load.phases), manager.advisor.on_load(load), render_load(load, []))


def _of_job(manager: Manager, job: JobReport, loads: list[LoadReport]) -> str:
    files = [_checkpoint(manager, load) for load in loads]
    files += [_source(file.source, file.name) for file in job.files if file.role != timeline.CHECKPOINT]
    later = sum(phase.seconds for phase in job.later_waits)
    until = f"from Generate to {'the first step' if job.has_sampled else 'its end'}"
    if later:
        until = f"in all: {format_seconds(job.seconds)} {until}, and {format_seconds(later)} in mid-job"
    top = _headline(job.seconds + later, until, job.started_at, files) + _shares(list(_with_loads_opened(job, loads)))
    verdicts = [*job.verdicts, *(verdict for load in loads[:_NAMED_FILES] for verdict in manager.advisor.on_load(load))]
    worthy = sorted((each for each in verdicts if each.cause != "none"), key=lambda each: -each.saving_seconds)
    details = render_job(job, []) + "".join(
        f"<p><b>The load of {file_name(load.checkpoint)}</b></p>{render_load(load, [])}"
        for load in loads[:_NAMED_FILES]
    )
    has_merged = job.seconds_of(timeline.MERGE) >= WORTH_SECONDS
    nothing = Verdict("none", "Nothing worth fixing." + " LoRAs are merged once after each change." * has_merged)
    return _summary(
        manager, top + "".join(map(notice, job.problems)), worthy or ([] if job.problems else [nothing]), details
    )


def _summary(manager: Manager, top: str, verdicts: list[Verdict], details: str) -> str:
    held = manager.service.store.held_bytes
    first = next((each for each in verdicts if each.remedy), next(iter(verdicts), None))
    if first is not None and not first.actions and not first.is_remedied:  # One that a button mends may serve as well.
        rivals = (each for each in verdicts if each.actions and each.saving_seconds >= first.saving_seconds / 2)
        first = next(rivals, first)
    others = [render_remedy(each, held) for each in verdicts if each is not first]
    more = f", and {len(others)} more finding{'s' * (len(others) > 1)}" * bool(others)
    return (
        f"<div>{top}</div>{render_remedy(first, held, is_main=True) if first else ''}"
        f'<details data-key="details"><summary>Every phase{more}</summary>'
        f"{''.join(f'<div>{each}</div>' for each in others)}{details}</details>"
    )


def _loads_of(job: JobReport, loads: Sequence[LoadReport]) -> list[LoadReport]:
    """The oldest first. A load in mid-job begins where that wait does."""
    end = max([job.seconds, *(phase.start + phase.seconds for phase in job.later_waits)])
    names = {file.name for file in job.files if file.role == timeline.CHECKPOINT}
    during = (load for load in reversed(loads) if 0 <= load.started_at - job.started_at <= end and not load.error)
    return [load for load in during if load.checkpoint.rpartition("/")[2] in names]


def _with_loads_opened(job: JobReport, loads: list[LoadReport]) -> Iterator[Phase]:
    """What a host has put off is added to a load later, and the job has that as a phase of its own."""
    by_phase = {f"Load {load.checkpoint.rpartition('/')[2]}": load for load in loads}
    for phase in (*job.phases, *job.later_waits):
        left = phase.seconds
        for part in by_phase[phase.name].phases if phase.name in by_phase else ():
            yield Phase(part.name, seconds := min(left, part.seconds), kind=part.kind)
            left -= seconds
        yield Phase(phase.name, left, kind=phase.kind)


def _headline(seconds: float, until: str, started_at: float, files: list[str]) -> str:
    rest = f"<span>and {len(files) - _NAMED_FILES} more</span>" * (len(files) > _NAMED_FILES)
    return (
        f'<div class="warmload-headline"><b class="warmload-total">{format_seconds(seconds)}</b><span>{until}</span>'
        f'{"".join(files[:_NAMED_FILES])}{rest}<span class="warmload-quiet">{moment(started_at)}</span></div>'
    )


def _checkpoint(manager: Manager, load: LoadReport) -> str:
    return _source(load.source, load.checkpoint, manager.fate_of(load.checkpoint))


def _source(source: str, name: str, remark: str = "") -> str:
    origin = badge(source, SOURCES.get(source, source))
    return f"<span><b>{file_name(name)}</b> from {origin}{f' {text(remark)}' * bool(remark)}</span>"


def _shares(phases: Sequence[Phase]) -> str:
    total = max(1e-9, sum(phase.seconds for phase in phases))
    by_kind: dict[tuple[str, int], float] = defaultdict(float)
    for phase in phases:
        by_kind[_SHARES.get(phase.kind, _OTHER)] += phase.seconds
    shown = {share: seconds for share, seconds in by_kind.items() if seconds >= total * _LEAST_SHARE}
    bar = "".join(
        f'<span class="warmload-colour-{colour}" style="flex:{100 * seconds / total:.2f} 1 0">'
        f"{text(words) * (seconds >= total * _SHARE_FOR_A_LABEL)}</span>"
        for (words, colour), seconds in shown.items()
    )
    key = "".join(
        f'<span><i class="warmload-colour-{colour}"></i>'
        f"{text(words)} {format_seconds(seconds)} ({seconds / total:.0%})</span>"
        for (words, colour), seconds in shown.items()
    )
    return f'<div class="warmload-shares" aria-hidden="true">{bar}</div><p class="warmload-key">{key}</p>'
