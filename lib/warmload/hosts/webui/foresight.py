"""Knowing which files a job will ask for, and when the host leaves the disk alone."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from modules import sd_models, shared

from ...manager.manager import Manager
from ...manager.outlook import Choice
from ..patches import Function, Wrapper
from . import settings
from .listing import listed_name, path_of, path_of_module
from .seams import Seams

SEAMS: Seams = {
    "modules.sd_samplers_common": {"Sampler.launch_sampling": "self, ...", "Sampler.callback_state": "self, ..."},
    "modules.shared_state": {"State.begin": "self, ...", "State.end": "self, ..."},
}
_AXES = ("xyz_plot_x", "xyz_plot_y", "xyz_plot_z")  # X/Y/Z leaves them on `shared.state`, also after its job.
_NO_CHECKPOINT = (None, "", "None", "none", "Use same checkpoint")
_SAME_MODULES = "Use same choices"


class _Coming(NamedTuple):
    """A checkpoint that a job will load, and the modules that it will have then."""

    info: Any
    modules: tuple[Path, ...]

    @property
    def choice(self) -> Choice:
        return Choice(listed_name(self.info), (path_of(self.info), *self.modules))


class Foresight:
    """A job reads its LoRAs, ControlNets and upscalers before a sampler's first step ends, or after its last.

    Not all of those reads can be seen, so ours run only in between, except for those of the job's own add-ons.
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
            if not self._depth and not self.live_axes():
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

    def live_axes(self) -> list[Any]:
        axes = (getattr(shared.state, name, None) for name in _AXES)
        return [axis for axis in axes if axis is not None and not any(axis is spent for spent in self._spent_axes)]

    def _plan(self, request: Any) -> None:
        running = getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)
        # It has just been loaded with the job's modules. The job's other checkpoints get the same, not their own.
        modules = self._manager.modules.paths_of(listed_name(running)) if running else ()
        refiner, hires = _find(getattr(request, "refiner_checkpoint", None)), _hires_pass(request, running, modules)
        soon = [*_each_with(modules, [refiner]), *([hires] if hires else [])]
        later = _each_with(modules, [running]) if soon else []
        for axis in self.live_axes():
            label = getattr(getattr(axis, "axis", None), "label", None)
            if label in ("Checkpoint name", "Refiner checkpoint"):
                to_come = _each_with(modules, self._to_come(axis, running if label == "Checkpoint name" else refiner))
                soon, later = soon + to_come[:1], later + to_come
        soon = [each for each in soon if not _is_same(each.info, running) or set(each.modules) != set(modules)]
        self._expect(soon, later)

    def _to_come(self, axis: Any, current: Any) -> list[Any]:
        """The rest of an axis. A name may be on it twice, and an inner axis starts again."""
        infos = list(map(_find, axis.values))
        start = self._places.get(id(axis), 0)
        places = (index % len(infos) for index in range(start, start + len(infos)))
        place = self._places[id(axis)] = next((index for index in places if _is_same(infos[index], current)), start)
        return [info for info in infos[place + 1 :] if info and not _is_same(info, current)]

    def _expect(self, soon: list[_Coming], later: list[_Coming]) -> None:
        self._manager.read_for_job([each.choice for each in soon], [each.choice for each in later])


def _each_with(modules: tuple[Path, ...], infos: list[Any]) -> list[_Coming]:
    return [_Coming(info, modules) for info in infos if info]


def _hires_pass(request: Any, running: Any, modules: tuple[Path, ...]) -> _Coming | None:
    """None if it has neither a checkpoint nor modules of its own."""
    if not getattr(request, "enable_hr", False):
        return None
    info, names = _find(getattr(request, "hr_checkpoint_name", None)), getattr(request, "hr_additional_modules", None)
    if not isinstance(names, list) or _SAME_MODULES in names:
        return _Coming(info, modules) if info else None
    listed = getattr(sys.modules.get("modules_forge.main_entry"), "module_list", {})
    own = tuple(path_of_module(listed[name]) for name in map(os.path.basename, names) if name in listed)
    return _Coming(info or running, own) if info or running else None


def _find(name: Any) -> Any:
    return sd_models.get_closet_checkpoint_match(name) if isinstance(name, str) and name not in _NO_CHECKPOINT else None


def _is_same(info: Any, other: Any) -> bool:
    return bool(getattr(info, "filename", None) == getattr(other, "filename", None))
