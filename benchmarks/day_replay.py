"""Replays one day in one web UI, and works out how long it waited for weights."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from day_plans import Generate, Grid, Pause, Restart, Select, Step
from launching import Launcher
from web_ui import HostError, Selection


@dataclass
class Job:
    """One request for images, with the selecting before it."""

    model: int
    images: int
    seconds: float
    pixels: str
    is_repeat: bool  # The same image again, so it needs no weights.
    is_first: bool  # It uses a model for the first time that day.
    sources: list[str]  # Of Warmload's loads.


@dataclass
class Outcome:
    jobs: list[Job] = field(default_factory=list)
    start_seconds: list[float] = field(default_factory=list)
    peak_anonymous: int = 0
    peak_total: int = 0
    kills: int = 0
    failure: str | None = None

    def wait(self, *, only_first: bool = False) -> float:
        """Against the median of a model's repeats, since background work may slow the one right after a switch."""

        def image_seconds(model: int) -> float:
            return statistics.median(job.seconds for job in self.jobs if job.is_repeat and job.model == model)

        waiting = (job for job in self.jobs if not job.is_repeat and (job.is_first or not only_first))
        return sum(job.seconds - job.images * image_seconds(job.model) for job in waiting)


class Replay:
    def __init__(self, launcher: Launcher, models: list[Selection]) -> None:
        self._launcher, self._models, self._with_warmload = launcher, models, launcher.with_warmload
        self._outcome = Outcome()
        self._used: set[int] = set()
        self._is_starting = True
        self._selected, self._selecting_seconds, self._is_loaded = 0, 0.0, False

    def run(self, steps: list[Step], before_restart: Callable[[], None]) -> Outcome:
        outcome, group, began = self._outcome, self._launcher.group, time.time()
        with group.watching() as peaks:
            try:
                self._start()
                if self._with_warmload and any(x["started_at"] < began for x in self._host.get("/warmload/v1/loads")):
                    raise HostError("Warmload remembers earlier loads. Give the web UI $DATA_DIR as its --data-dir.")
                for number, step in enumerate(steps, 1):
                    remark = self._take(step, before_restart)
                    print(f"  {number}/{len(steps)} at {time.time() - began:.0f} s: {remark}", flush=True)
            except HostError as error:
                outcome.failure = str(error)
        outcome.peak_anonymous, outcome.peak_total, outcome.kills = peaks.anonymous, peaks.total, group.kills()
        return outcome

    def _take(self, step: Step, before_restart: Callable[[], None]) -> str:
        match step:
            case Select(model):
                self._selected, self._is_loaded = model, False
                starting = self._host.wait_for_first_model() if self._is_starting else 0.0
                self._selecting_seconds, self._is_starting = starting + self._host.select(self._models[model]), False
                return f"selected {self._models[model].checkpoint} in {self._selecting_seconds:.2f} s"
            case Generate(images):
                return "drew in " + ", ".join(self._draw() for _ in range(images))
            case Grid(models):
                return f"a grid over {len(models)} models in {self._draw(models)}"
            case Pause(seconds):
                time.sleep(seconds)
                return f"paused for {seconds} s"
            case Restart(seconds):
                self._launcher.group.stop_all()
                before_restart()
                self._start()
                time.sleep(seconds)
                return f"restarted in {self._outcome.start_seconds[-1]:.1f} s, and rested for {seconds} s"

    def _start(self) -> None:
        began = time.perf_counter()
        self._host = self._launcher.start()
        self._outcome.start_seconds.append(time.perf_counter() - began)
        self._is_loaded, self._listed_until = False, time.time()
        self._is_starting = True

    def _draw(self, grid: tuple[int, ...] = ()) -> str:
        host, selection, models = self._host, self._models[self._selected], grid or (self._selected,)
        drawn = host.draw(selection, **(host.grid_request([self._models[each] for each in grid]) if grid else {}))
        if not grid:
            host.check_selected(selection)
        sources = [load["source"] for load in host.loads_since(self._listed_until)] if self._with_warmload else []
        seconds, is_repeat = self._selecting_seconds + drawn.seconds, self._is_loaded and not grid
        is_first = not self._used.issuperset(models)
        self._outcome.jobs.append(Job(self._selected, len(models), seconds, drawn.pixels, is_repeat, is_first, sources))
        self._used.update(models)
        # After a grid, the forks bring the selected model back only for the next image.
        self._is_loaded, self._selecting_seconds, self._listed_until = not grid, 0.0, time.time()
        return f"{drawn.seconds:.2f} s" + (f" (from {', '.join(sources)})" if sources else "")
