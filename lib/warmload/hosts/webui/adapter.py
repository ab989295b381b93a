"""The part of an adapter that is the same in every web UI: settings, tab, routes, log and hashes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from modules import script_callbacks, sd_models, shared
from torch import Tensor

from ...cache.budget import parse_budget
from ...timing.recorder import Progress, Recorder
from ...ui.status import Status
from ..patches import Function, Patches
from ..service import Service
from . import settings, web
from .hashes import Hashes

Wrapper = tuple[Any, str, Function]  # An owner, the name of its function, and our handler.


class WebUiAdapter(ABC):
    """Outside a switch of our own, and in other threads, each wrapped function behaves as it always did."""

    DROPDOWN = "#setting_sd_model_checkpoint"

    def __init__(self, hashes: Hashes) -> None:
        self.service = Service()
        self._patches = Patches()
        self._hashes = hashes
        self._one_switch_at_a_time = threading.RLock()  # The start-up load is outside the host's queue.
        self._settings_problem: str | None = None
        self._limitations: list[str] = []

    @abstractmethod
    def _wrappers(self) -> Iterable[Wrapper]: ...

    @abstractmethod
    def _running_weights(self) -> Iterable[Tensor]: ...

    def install(self) -> None:
        for owner, name, handler in self._wrappers():
            self._patches.wrap(owner, name, handler)
        script_callbacks.on_ui_settings(lambda: settings.register(self._apply_settings))
        script_callbacks.on_ui_tabs(lambda: web.tabs(self.service.log, self._status, self.DROPDOWN))
        script_callbacks.on_app_started(lambda demo, app: web.add_routes_behind_login(app, self.service.log))

    def uninstall(self) -> None:
        with self._one_switch_at_a_time:
            self._patches.undo()

    def _read_budget_setting(self) -> None:
        try:
            self.service.chosen_budget_bytes, self._settings_problem = parse_budget(settings.ram_budget()), None
        except ValueError as error:
            self.service.chosen_budget_bytes, self._settings_problem = None, f"{error} The automatic budget applies."

    def _apply_settings(self) -> None:
        self._read_budget_setting()
        if settings.is_enabled():
            self.service.rebudget(self._running_weights())
        else:
            self.service.cache.budget_bytes = 0

    def _status(self) -> Status:
        off = None if settings.is_enabled() else "Warmload is switched off in Settings, so the web UI loads by itself."
        return self.service.status(notice for notice in (off, self._settings_problem, *self._limitations) if notice)

    @contextmanager
    def _recording(self, info: Any) -> Iterator[Recorder]:
        job_text = shared.state.textinfo

        def show_in_progress_bar(progress: Progress) -> None:
            shared.state.textinfo = f"Loading the checkpoint: {progress}"

        with self._hashes.paused(), self.service.log.recording(listed_name(info)) as recorder:
            recorder.progress_listeners.append(show_in_progress_bar)
            self._read_budget_setting()
            try:
                yield recorder
            except BaseException:
                self._hashes.abandon(info.filename)
                raise
            finally:
                shared.state.textinfo = job_text
                self._hashes.no_more_bytes(info.filename)
            if sd_models.model_data.sd_model is not None:
                self._hashes.catch_up(sd_models.model_data.sd_model)
                recorder.mark("Finish the hash")
            if self._hashes.is_pending(info.filename):
                recorder.note("Its hash is being finished in the background.")


def listed_name(info: Any) -> str:
    return str(info.name).replace("\\", "/")
