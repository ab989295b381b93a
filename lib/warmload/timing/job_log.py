"""The running job and the recent ones, for the console, the panel and the API."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ..common.console import logger
from .timeline import LOAD, FileRead, JobReport, Timeline

KEPT_JOBS = 50
_KEPT_QUIET_JOBS = 5
_LONG_WAIT_SECONDS = 2


def worth_listing(jobs: Sequence[JobReport]) -> list[JobReport]:
    """The latest, and those that waited for something."""
    return [job for job in jobs if job.is_notable or job is jobs[0]]


class JobLog:
    """Readers need no lock, since `reports` is replaced whole. Only the job's own thread is timed."""

    def __init__(self) -> None:
        self.reports: tuple[JobReport, ...] = ()  # Newest first.
        self.running: Timeline | None = None
        self.thread: int | None = None
        self.paths: dict[tuple[str, str], Path] = {}  # Of slow add-ons, by role and listed name. No report has one.

    def span(self, name: str, kind: str) -> AbstractContextManager[None]:
        """A web UI may hand a load to another thread, and wait for it."""
        timeline = self.running
        is_timed = timeline is not None and (kind == LOAD or self.thread == threading.get_ident())
        return timeline.span(name, kind) if timeline and is_timed else nullcontext()

    def note_file(self, file: FileRead) -> None:
        if (timeline := self.running) is not None:
            timeline.note_file(file)

    def note_problem(self, text: str) -> None:
        timeline = self.running
        if timeline is None or text not in timeline.problems:
            logger.warning(text)
        if timeline is not None:
            timeline.problems[text] = None

    def put(self, report: JobReport) -> None:
        """It replaces an earlier state of the same job. Jobs that waited for nothing push out only their like."""
        reports = [report, *(other for other in self.reports if other.started_at != report.started_at)]
        surplus = [other for other in reports if not other.is_notable][_KEPT_QUIET_JOBS:]
        self.reports = tuple(other for other in reports if other not in surplus)[:KEPT_JOBS]

    def announce(self, report: JobReport) -> None:
        """A load has a line of its own."""
        if report.verdicts and report.verdicts[0].saving_seconds >= _LONG_WAIT_SECONDS:
            logger.info(f"{report.summary()} {report.verdicts[0]}")
