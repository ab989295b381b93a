"""The recent loads of one host, for the console, the panel and the API."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..common.console import logger
from ..common.errors import CheckpointError, first_line, is_out_of_memory
from ..system.memory import measure_swapping
from .history import History, merged
from .recorder import Progress, Recorder
from .report import LoadReport
from .verdicts import Verdict, verdicts_on

_LONG_LOAD_SECONDS = 2
_MOST_ALERTS = 3


def explain(error: BaseException) -> str:
    """Any error as a message for users."""
    if is_out_of_memory(error):
        detail = first_line(error) or type(error).__name__
        return (
            f"Memory ran out ({detail}). Close other programs, or choose a smaller model. "
            "On Windows, let the system manage the paging file's size."
        )
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


class LoadLog:
    """The running load and the recent ones. Readers need no lock, since `reports` is replaced whole."""

    def __init__(self) -> None:
        self.reports: tuple[LoadReport, ...] = ()  # Newest first.
        self.alerts: tuple[LoadReport, ...] = ()  # The failures of this run that nobody has dismissed.
        self.judge: Callable[[LoadReport], list[Verdict]] = lambda report: verdicts_on(report, self.reports)
        self.running: Recorder | None = None
        self.history: History | None = None
        self._lock = threading.Lock()

    def keep_in(self, history: History) -> None:
        with self._lock:
            self.reports = merged(history.file.read(), reversed(self.reports))
            self.history = history

    @contextmanager
    def recording(self, checkpoint: str) -> Iterator[Recorder]:
        recorder = self.running = Recorder(checkpoint)
        bar = _ConsoleBar()
        recorder.progress_listeners.append(bar.show)
        error, swapped = None, measure_swapping()
        try:
            yield recorder
        except BaseException as failure:
            error = explain(failure)
            raise
        finally:
            bar.close()
            recorder.evidence.swapped_bytes = measure_swapping().since(swapped)
            self.add(recorder.finish(error))
            self.running = None

    def add(self, report: LoadReport) -> None:
        with self._lock:
            self._put(report)
            others = [alert for alert in self.alerts if alert.checkpoint != report.checkpoint]
            self.alerts = (*others, *[report] * bool(report.error))[-_MOST_ALERTS:]
        verdicts = self.judge(report) if report.seconds >= _LONG_LOAD_SECONDS else []
        line = report.summary()
        if verdicts and verdicts[0].remedy:
            line += f" {verdicts[0]}"
        logger.log(logging.ERROR if report.error else logging.INFO, line)

    def dismiss(self, checkpoint: str) -> None:
        with self._lock:
            self.alerts = tuple(alert for alert in self.alerts if alert.checkpoint != checkpoint)

    def amend(self, started_at: float, change: Callable[[LoadReport], LoadReport]) -> None:
        with self._lock:
            if report := next((r for r in self.reports if r.started_at == started_at and not r.error), None):
                self._put(change(report))

    def _put(self, report: LoadReport) -> None:
        self.reports = merged(self.reports, [report])
        if self.history is not None:
            self.history.save(report)


class _ConsoleBar:
    """A progress bar that appears only once a load has taken long."""

    def __init__(self) -> None:
        self._bar: tqdm[None] | None = None  # type: ignore[type-var]

    def show(self, progress: Progress) -> None:
        if progress.done_bytes == progress.total_bytes:
            self.close()
        elif self._bar is not None:
            self._bar.update(progress.done_bytes - self._bar.n)
        elif progress.seconds >= _LONG_LOAD_SECONDS:
            self._bar = tqdm(  # type: ignore[assignment]
                desc="Warmload",
                initial=progress.done_bytes,
                total=progress.total_bytes,
                unit="B",
                unit_scale=True,
                leave=False,
                disable=None,  # A log file gets the summary alone.
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
