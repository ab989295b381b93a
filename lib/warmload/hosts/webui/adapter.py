"""The part of an adapter that is the same in every web UI: settings, manager, log and hashes."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from modules import script_callbacks, scripts, sd_models, shared
from torch import Tensor

from ...common.console import logger
from ...manager.service import Service
from ...manager.staging_options import parse_staging
from ...store.budget import parse_budget
from ...system.stalls import STALL_LIMIT
from ...timing.recorder import Progress, Recorder
from ...timing.report import HASH
from ..patches import Function, Patches, Wrapper
from . import choices, clients, foresight, settings, web
from .hashes import Hashes
from .host import WebUiHost
from .listing import listed_name, path_of
from .phases import HostTimer
from .seams import Seams, first_difference

_NOTABLE_WAIT_SECONDS = 0.05


class WebUiAdapter(ABC):
    """Outside a switch of our own, and in other threads, each wrapped function behaves as it always did."""

    NAME: ClassVar[str]
    EXTENSIONS: ClassVar[tuple[str, ...]] = (".safetensors", ".ckpt")
    DROPDOWN = "#setting_sd_model_checkpoint"
    DROPDOWN_ACTS_ON_CHANGE = True  # Otherwise it acts only on a user's input.

    def __init__(self, hashes: Hashes) -> None:
        self.service = Service()
        self.host = WebUiHost(self.NAME, self.EXTENSIONS, self.service, hashes)
        self._patches = Patches()
        self._hashes = hashes
        self._selection: Any = choices.Choices()  # Forge has its own kind.
        self._timer = HostTimer()
        self._one_switch_at_a_time = threading.RLock()  # The start-up load is outside the host's queue.

    @abstractmethod
    def _wrappers(self) -> Iterable[Wrapper]: ...

    @abstractmethod
    def _running_weights(self) -> Iterable[Tensor]: ...

    def install(self) -> None:
        self.host.limitations = []
        wrappers = [*self._wrappers(), *self._timer.wrappers()]
        if self._has(foresight.SEAMS, "a job's next checkpoint is not read ahead"):
            wrappers += self.host.foresight.wrappers()
        if self._has(choices.SEAMS, "an API client may not hear of a refusal"):
            wrappers += [*self._selection.wrappers(), (scripts.ScriptRunner, "before_process", self._before_process)]
            script_callbacks.on_app_started(self._selection.app_started)
        for owner, name, handler in wrappers:
            self._patches.wrap(owner, name, handler)
        self._read_settings()
        STALL_LIMIT.is_interrupted = lambda: bool(shared.state.job and getattr(shared.state, "interrupted", False))
        script_callbacks.on_ui_settings(lambda: settings.register(self._apply_settings))
        web.register(self.host.manager, self.DROPDOWN, host_selects=not self.DROPDOWN_ACTS_ON_CHANGE)

    def uninstall(self) -> None:
        self.host.manager.stop()
        with self._one_switch_at_a_time:
            self._patches.undo()

    def _before_process(self, original: Function, runner: Any, p: Any) -> Any:
        return self._selection.before_process(original, runner, p)

    def _has(self, seams: Seams, or_else: str) -> bool:
        if difference := first_difference(seams):
            notice = f"This {self.NAME} differs from the versions that Warmload knows ({difference}), so {or_else}."
            self.host.limitations.append(notice)
            logger.warning(notice)
        return difference is None

    def _read_settings(self) -> None:
        service, problems = self.service, []
        service.is_enabled = settings.is_enabled()
        try:
            service.chosen_budget_bytes = parse_budget(settings.ram_budget())
        except ValueError as error:
            service.chosen_budget_bytes = None
            problems.append(f"{error} The automatic budget applies.")
        folder, limit = settings.staging() if service.is_enabled else ("", 0)
        try:
            service.stage_in(*parse_staging(folder, limit, self.host.folders()), host_name=self.NAME)
        except ValueError as error:
            service.stage_in(None)
            problems.append(f"{error} Nothing is staged.")
        self.host.settings_problems = problems

    def _apply_settings(self) -> None:
        self._read_settings()
        if not self.service.is_enabled:
            self.service.prefetcher.cancel()
        self.service.rebudget(self._running_weights())

    @contextmanager
    def _recording(self, info: Any, modules: Sequence[str] = ()) -> Iterator[Recorder]:
        job_text, paths = shared.state.textinfo, [path_of(info), *(Path(module).absolute() for module in modules)]

        def show_in_progress_bar(progress: Progress) -> None:
            shared.state.textinfo = f"Loading the checkpoint: {progress}"

        self._read_settings()
        try:
            with (
                self._hashes.paused(),
                self.service.loading(listed_name(info), paths, show_in_progress_bar) as recorder,
                self._timer.timing(recorder),
                self._finishing_hash(info, recorder),
            ):
                yield recorder
        except Exception as error:
            clients.mark_as_failed_load(error)
            raise
        finally:
            shared.state.textinfo = job_text

    @contextmanager
    def _finishing_hash(self, info: Any, recorder: Recorder) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._hashes.abandon(info.filename)
            raise
        self._hashes.no_more_bytes(info.filename)
        if sd_models.model_data.sd_model is not None:
            self._hashes.label(sd_models.model_data.sd_model)
        if self._hashes.is_pending(info.filename):
            recorder.note("Its hash is being finished in the background.")

    def _wait_for_hash(self, model: Any) -> None:
        """The host reads the hash first of all when it generates. The wait counts towards the model's load."""
        info, began = model.sd_checkpoint_info, time.perf_counter()
        self._hashes.wait_for(info.filename)
        self._hashes.repeat_if_failed(info)
        self._hashes.require_no_hole(info)
        seconds, log = time.perf_counter() - began, self.service.log
        if seconds >= _NOTABLE_WAIT_SECONDS and log.reports and log.reports[0].checkpoint == listed_name(info):
            phase = "Wait for the hash before the first image"
            log.amend(log.reports[0].started_at, lambda report: report.followed_by(phase, seconds, 0, HASH))
        if not model.sd_model_hash and not shared.cmd_opts.no_hashing:  # Otherwise an image needs nothing of the drive.
            self._hashes.label(model)
