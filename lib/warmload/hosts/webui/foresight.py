"""Knowing which checkpoints a job will ask for, and when the host leaves the disk alone."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modules import sd_models, shared

from ...loader.scheduler import Priority
from ...manager.manager import Manager
from ..patches import Function, Wrapper
from . import settings
from .listing import listed_name, path_of
from .seams import Seams

SEAMS: Seams = {
    "modules.sd_samplers_common": {"Sampler.launch_sampling": "self, ...", "Sampler.callback_state": "self, ..."},
    "modules.shared_state": {"State.begin": "self, ...", "State.end": "self, ..."},
}
_AXES = ("xyz_plot_x", "xyz_plot_y", "xyz_plot_z")  # X/Y/Z leaves them on `shared.state`, also after its job.
_NO_CHECKPOINT = (None, "", "None", "none", "Use same checkpoint")


class Foresight:
    """A job reads its LoRAs, ControlNets and upscalers before a sampler's first step ends, or after its last.

    They are mapped, so the reads themselves cannot be seen. Ours run only in between.
    """

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._is_on = False
        self._is_sampling = False
        self._depth = 0
        self._spent_axes: list[Any] = []
        self._places: dict[int, int] = {}  # How far the grid has come along each axis, by its id.

    def wrappers(self) -> Iterator[Wrapper]:
        self._is_on = True
        sampler = importlib.import_module("modules.sd_samplers_common").Sampler
        yield sampler, "callback_state", self._after_step
        yield sampler, "launch_sampling", self._sample
        for name in ("begin", "end"):  # After an error, the host does not call `end`.
            yield importlib.import_module("modules.shared_state").State, name, self._forget_job

    @property
    def is_generating(self) -> bool:
        return self._depth > 0

    @property
    def is_working(self) -> bool:
        return bool(self._depth or shared.state.job)

    @property
    def may_be_reading(self) -> bool:
        return self._is_on and self.is_working and not self._is_sampling

    @contextmanager
    def generating(self, request: Any) -> Iterator[None]:
        """Around each `process_images_inner`. Extensions such as ADetailer nest them."""
        self._depth += 1
        try:
            if self._depth == 1 and self._is_on and settings.is_enabled():
                self._plan(request)
            yield
        finally:
            self._depth -= 1
            if not self._depth and not self._live_axes():
                self._expect([], [])

    def _after_step(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._is_sampling = True
        return original(*args, **kwargs)

    def _sample(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self._is_sampling = False

    def _forget_job(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._spent_axes, self._places = [getattr(shared.state, name, None) for name in _AXES], {}
        self._is_sampling = False
        self._expect([], [])
        return original(*args, **kwargs)

    def _live_axes(self) -> list[Any]:
        axes = (getattr(shared.state, name, None) for name in _AXES)
        return [axis for axis in axes if axis is not None and not any(axis is spent for spent in self._spent_axes)]

    def _plan(self, request: Any) -> None:
        running = getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)
        serves_refiner = settings.serves_refiner()
        refiner = _find(getattr(request, "refiner_checkpoint", None)) if serves_refiner else None
        hires = _find(getattr(request, "hr_checkpoint_name", None)) if getattr(request, "enable_hr", False) else None
        soon, later = [refiner, hires], [running] if refiner or hires else []
        for axis in self._live_axes():
            label = getattr(getattr(axis, "axis", None), "label", None)
            if label == "Checkpoint name" or (label == "Refiner checkpoint" and serves_refiner):
                to_come = self._to_come(axis, running if label == "Checkpoint name" else refiner)
                soon, later = soon + to_come[:1], later + to_come
        self._expect([info for info in soon if info and not _is_same(info, running)], list(filter(None, later)))

    def _to_come(self, axis: Any, current: Any) -> list[Any]:
        """The rest of an axis. A name may be on it twice, and an inner axis starts again."""
        infos = list(map(_find, axis.values))
        start = self._places.get(id(axis), 0)
        places = (index % len(infos) for index in range(start, start + len(infos)))
        place = self._places[id(axis)] = next((index for index in places if _is_same(infos[index], current)), start)
        return [info for info in infos[place + 1 :] if info and not _is_same(info, current)]

    def _expect(self, soon: list[Any], later: list[Any]) -> None:
        service, paths = self._manager.service, list(map(path_of, soon))
        service.store.expected = frozenset([*paths, *map(path_of, later)])
        service.prefetcher.cancel(lambda job: job.priority is Priority.FORESEEN and job.path not in paths)
        for info, path in zip(soon, paths, strict=True):
            self._manager.prefetch(listed_name(info), path, Priority.FORESEEN)


def _find(name: Any) -> Any:
    return sd_models.get_closet_checkpoint_match(name) if isinstance(name, str) and name not in _NO_CHECKPOINT else None


def _is_same(info: Any, other: Any) -> bool:
    return bool(getattr(info, "filename", None) == getattr(other, "filename", None))
