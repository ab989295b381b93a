"""Following a job from Generate to its end: its timeline, and the add-ons that it names."""

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from modules import errors, scripts, shared

from ...formats.loras import is_for_another_family
from ...manager.manager import Manager
from ...manager.roles import AddOn
from ...timing.job_verdicts import verdicts_on_job
from ...timing.timeline import JobReport, Timeline
from ..patches import Function, Wrapper
from ..specs import HostSpec
from . import settings
from .add_ons.problems import Problems
from .add_ons.requests import along_axis, named_in
from .foresight import Foresight
from .seams import Seams

SEAMS: Seams = {
    "modules.errors": {"display": "e, task"},
    "modules.sd_samplers_common": {"Sampler.launch_sampling": "self, ..."},
    "modules.shared_state": {"State.begin": "self, ...", "State.end": "self, ..."},
    "modules.scripts": {"ScriptRunner.before_process": "self, p"},
}


class Jobs:
    """A job lasts from the web UI's `State.begin` to its `end`. Without those, each request is a job of its own."""

    def __init__(self, spec: HostSpec, manager: Manager, foresight: Foresight) -> None:
        self.problems = Problems(manager.service.jobs, lambda: self.request, is_fork=spec.patcher is not None)
        self._spec = spec
        self._manager = manager
        self._log = manager.service.jobs
        self._foresight = foresight
        self._is_on = False
        self._was_begun = False
        self._queued: dict[Any, float] = {}  # When each waiting task came, by its id.
        self._generating: list[Any] = []  # Extensions such as ADetailer nest requests.
        self._latest_request: int | None = None
        self._first_prompt: Any = None
        self._checkpoint: str | None = None
        self._lora_tags: list[int] = []
        self._judged: set[AddOn] = set()  # Against the checkpoint that they were first used with.
        self._previous: tuple[JobReport, list[int], object] | None = None  # With its LoRAs and the latest load.

    def wrappers(self) -> Iterator[Wrapper]:
        self._is_on = True
        state = importlib.import_module("modules.shared_state").State
        yield state, "begin", self._begin
        yield state, "end", self._end
        yield importlib.import_module("modules.sd_samplers_common").Sampler, "launch_sampling", self._sample
        yield scripts.ScriptRunner, "before_process", self._before_process
        yield errors, "display", self.problems.display

    @property
    def request(self) -> Any:
        """The one that is being drawn, if any."""
        return self._generating[-1] if self._generating else None

    @contextmanager
    def generating(self, request: Any) -> Iterator[None]:
        """Around each `process_images_inner`."""
        if self._latest_request != id(request):
            self._arrive(request)
            self._expect(request)
        self._checkpoint = self._checkpoint or self._running_checkpoint()
        self._generating.append(request)
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            self._generating.pop()
            self._latest_request = None
            if not self._generating and (has_failed or not self._was_begun):  # After an error, `end` may never come.
                self._finish(has_failed=has_failed)

    def _begin(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._generating:
            self._finish()
            self._start()
            self._was_begun = True
        return original(*args, **kwargs)

    def _end(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._generating:
            self._finish()
        return original(*args, **kwargs)

    def _before_process(self, original: Function, runner: Any, p: Any) -> Any:
        self._arrive(p)
        result = original(runner, p)
        self._expect(p)  # The scripts may have changed its prompts.
        return result

    def _sample(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if (timeline := self._log.running) is not None:
            timeline.begin_sampling()
            self._point_out_other_families()
            self._publish(timeline)
        return original(*args, **kwargs)

    def _start(self) -> None:
        if self._is_on and settings.is_enabled():
            self._log.running, self._log.thread = Timeline(), None
            self._queued = dict(getattr(sys.modules.get("modules.progress"), "pending_tasks", {}))

    def _arrive(self, request: Any) -> None:
        if not (self._was_begun or self._generating):
            self._finish()
            self._start()
        self._latest_request = id(request)
        if (timeline := self._log.running) is not None and self._log.thread is None:
            self._log.thread, self._first_prompt = threading.get_ident(), getattr(request, "prompt", None)
            task = getattr(sys.modules.get("modules.progress"), "current_task", None)
            timeline.note_queue(self._queued.get(task, timeline.began_at))

    def _expect(self, request: Any) -> None:
        if self._log.running is None:
            return
        named, demand = named_in(request), self._manager.demand
        self._lora_tags.append(named.lora_tags)
        demand.expect(named.now, named.later)
        for axis in self._foresight.live_axes():
            unnamed = (demand.unnamed(add_ons) for add_ons in along_axis(axis, self._first_prompt))
            demand.expect([], next(filter(None, unnamed), []))

    def _running_checkpoint(self) -> str | None:
        return next((report.checkpoint for report in self._manager.service.log.reports if not report.error), None)

    def _point_out_other_families(self) -> None:
        model = self._manager.catalog.models.get(self._running_checkpoint() or "")
        if not (family := model and model.facts and model.facts.architecture.partition(" (")[0]):
            return
        for add_on in set(self._manager.demand.in_use) - self._judged:
            self._judged.add(add_on)
            if (own := self._manager.usage.of(add_on).family) and is_for_another_family(own, family):
                text = f"{add_on.path.name} is a LoRA for {own}, and the checkpoint is {family}."
                self._log.note_problem(text)
                if (request := self.request) is not None:
                    request.comment(text)

    def _publish(self, timeline: Timeline) -> JobReport:
        report, (repeated, lora_tags, load) = timeline.report(), self._previous or (None, [], None)
        verdicts = verdicts_on_job(
            report,
            repeated if load == self._latest_load() else None,
            self._spec.advice,
            has_same_loras=lora_tags == self._lora_tags and len(set(lora_tags)) <= 2,  # More are a grid's.
        )
        self._log.put(report := replace(report, verdicts=tuple(verdicts)))
        return report

    def _latest_load(self) -> object:
        return [report.started_at for report in self._manager.service.log.reports[:1]]

    def _finish(self, *, has_failed: bool = False) -> None:
        timeline, self._log.running = self._log.running, None
        if timeline is not None and (timeline.has_sampled or timeline.problems):
            report = self._publish(timeline)
            self._log.announce(self._manager.advisor.on_job(report))
            self._previous = report, self._lora_tags, self._latest_load()
        was_stopped = any(
            getattr(shared.state, name, False) for name in ("interrupted", "skipped", "stopping_generation")
        )
        is_whole = timeline is not None and timeline.has_sampled and not (has_failed or was_stopped)
        self._manager.demand.end_job(self._checkpoint if is_whole else None)
        self._judged.clear()
        self.problems.end_job()
        self._was_begun, self._checkpoint, self._first_prompt, self._lora_tags = False, None, None, []
