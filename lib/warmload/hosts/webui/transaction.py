"""A switch of checkpoint, from the lock to the roll-back. It is the same in every web UI."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from modules import sd_models, shared

from ...common.console import logger
from ...loader.retry import release_frames, retrying_with_room
from ...manager.manager import Manager
from ...manager.service import Service
from ...system.arena import ARENA
from ...timing.log import explain
from ...timing.recorder import Progress, Recorder
from . import clients, settings
from .hashes import Hashes
from .listing import listed_name, path_of, path_of_module
from .phases import HostTimer
from .prompts import forget_cached_prompts

SwitchT = TypeVar("SwitchT", bound="Switch")


def _running_info() -> Any:
    return getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)


@dataclass
class SwitchCall(Generic[SwitchT]):
    """One call to a web UI's loader, with the steps that carry it out in that web UI."""

    info: Any  # The web UI's entry for the checkpoint.
    begin: Callable[[Any, Recorder, Service, Hashes], SwitchT]  # Makes the `Switch` of each attempt.
    check: Callable[[SwitchT], None]  # Opens the files, and refuses a bad one while the running model is untouched.
    apply: Callable[[SwitchT], Any]  # Runs the web UI's own loader, and returns its result.
    discard: Callable[[SwitchT, BaseException], None] | None = None  # Clears away what a failed `apply` has left.
    restore: Callable[["SwitchCall[SwitchT]"], None] | None = None  # Goes back to `previous` after the last attempt.
    on_error: Callable[[str], None] | None = None  # For a web UI that would swallow it.
    modules: Sequence[str] = ()  # The VAE and text encoders, which are remembered if the switch succeeds.
    may_repeat: bool = True  # Not with a state dict from another extension, which the host empties as it loads it.
    previous: Any = field(default_factory=_running_info)
    has_touched: bool = False  # Whether an attempt that is over has touched the running model.


class Switch:
    """The state of one attempt at a switch. A1111 and the forks each add their own."""

    def __init__(self, call: SwitchCall[Any], recorder: Recorder, service: Service, hashes: Hashes) -> None:
        self.call = call
        self.info = call.info
        self.recorder = recorder
        self.service = service
        self.hashes = hashes
        self.has_touched = False  # From here on, a failure may have harmed the running model.

    def running(self) -> AbstractContextManager[None]:
        """What must hold from the start of `check` to the end of `apply`."""
        return nullcontext()


class SwitchTransaction(Generic[SwitchT]):
    """Runs switches one at a time: records each, repeats it after lack of memory, and rolls back."""

    def __init__(self, manager: Manager, hashes: Hashes, read_settings: Callable[[], None]) -> None:
        self.service = manager.service
        self.timer = HostTimer()
        # The start-up load is outside the host's queue. A loader also holds it while it decides whether to switch.
        self.lock = threading.RLock()
        self._manager = manager
        self._hashes = hashes
        self._read_settings = read_settings
        self._this_thread = threading.local()

    @property
    def current(self) -> SwitchT | None:
        """The attempt that this thread is making."""
        switch: SwitchT | None = getattr(self._this_thread, "switch", None)
        return switch

    @property
    def stands_aside(self) -> bool:
        """Whether a call to the web UI's loader is left to it: within a switch, or while Warmload is off."""
        return self.current is not None or not settings.is_enabled()

    def run(self, call: SwitchCall[SwitchT]) -> Any:
        with self.lock:
            attempt = partial(self.attempt, call)
            try:
                return retrying_with_room(attempt, self.service.store) if call.may_repeat else attempt()
            except Exception as error:
                if call.on_error is not None:
                    call.on_error(explain(error))
                if call.restore is not None and call.previous is not None:
                    release_frames(error)
                    try:
                        call.restore(call)
                    except Exception:
                        logger.error("No model is loaded. Choose a checkpoint to go on.")
                raise

    def attempt(self, call: SwitchCall[SwitchT]) -> Any:
        """One recorded try, with no retry and no roll-back. `restore` loads the previous checkpoint with it."""
        with self.recording(call.info, call.modules) as recorder:
            switch = call.begin(call, recorder, self.service, self._hashes)
            try:
                with self._as_current(switch), ARENA.recycling(), switch.running():
                    call.check(switch)
                    switch.has_touched = True
                    result = call.apply(switch)
            except BaseException as error:
                if switch.has_touched and call.discard is not None:
                    call.discard(switch, error)
                raise
            finally:
                call.has_touched |= switch.has_touched
            if (file := recorder.checkpoint_file) is not None and self.service.loaded.get(file.path, file) != file:
                forget_cached_prompts()
            self._manager.remember_modules(listed_name(call.info), list(map(path_of_module, call.modules)))
            return result

    @contextmanager
    def recording(self, info: Any, modules: Sequence[str] = ()) -> Iterator[Recorder]:
        """Logs and times a load, and shows its progress in the page."""
        job_text, paths = shared.state.textinfo, [path_of(info), *map(path_of_module, modules)]

        def show_in_progress_bar(progress: Progress) -> None:
            shared.state.textinfo = f"Loading the checkpoint: {progress}"

        self._read_settings()
        try:
            with (
                self.service.loading(listed_name(info), paths, show_in_progress_bar) as recorder,
                self.timer.timing(recorder),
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

    @contextmanager
    def _as_current(self, switch: SwitchT) -> Iterator[None]:
        self._this_thread.switch = switch
        try:
            yield
        finally:
            self._this_thread.switch = None
