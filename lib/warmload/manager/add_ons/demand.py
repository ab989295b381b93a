"""Which add-ons are wanted: by the running job, by the user, and by habit. The cache's order follows from it."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from torch import Tensor

from ...loader.scheduler import Priority
from ..host import Host
from ..roles import LORA, AddOn
from ..service import Service
from .reader import AddOnReader
from .usage import Usage

_KEPT_PRELOADS = 16


class Demand:
    """A web UI does not say what it still holds. That shows by its tensors, or by a job that does not open a file."""

    def __init__(self, service: Service, host: Host, usage: Usage, reader: AddOnReader) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._service = service
        self._host = host
        self._usage = usage
        self._reader = reader
        self._named: dict[AddOn, bool] = {}  # By the running job, with whether its first step needs them.
        self._opened: set[AddOn] = set()
        self._passed_over: set[AddOn] = set()  # By the last job that named them.
        self._handed_out: weakref.WeakValueDictionary[AddOn, Tensor] = weakref.WeakValueDictionary()
        self._preloads: list[Path] = []
        self._dismissed: set[Path] = set()

    @property
    def in_use(self) -> list[AddOn]:
        """By the running job, so far."""
        return [*self._opened, *(add_on for add_on, is_due in self._named.items() if is_due and self.is_held(add_on))]

    @property
    def unopened(self) -> list[AddOn]:
        return [add_on for add_on in list(self._named) if add_on not in self._opened]

    def unnamed(self, add_ons: Iterable[AddOn]) -> list[AddOn]:
        return [add_on for add_on in add_ons if add_on not in self._named]

    def is_held(self, add_on: AddOn) -> bool:
        """Whether the web UI has it, and will still have it for the next image."""
        if add_on not in self._passed_over and add_on not in self._handed_out:
            return self._host.has_built(add_on)
        if add_on.role != LORA or self._host.keeps_loras_across_switches:
            return True
        return not self._service.is_loading() and self._host.selected_path() == self._host.active_path()

    def worths(self) -> dict[Path, float]:
        due = [add_on.path for add_on in self.unopened]
        held = {add_on.path: -1.0 for add_on in [*self._passed_over, *self._handed_out] if self.is_held(add_on)}
        return self._usage.worths(due) | held | dict.fromkeys(self._preloads, math.inf)

    def guess(self, checkpoints: Iterable[str]) -> None:
        """Reads their usual add-ons. It wakes no drive for a file that is in RAM."""
        left_out = self._dismissed | {file.path for file, _ in self._service.store.contents()}
        for add_on in dict.fromkeys(add_on for name in checkpoints for add_on in self._usage.usual_with(name)):
            if add_on.path not in left_out and not self.is_held(add_on):
                self._reader.read_ahead(add_on, Priority.GUESS)

    def expect(self, now: Sequence[AddOn], later: Sequence[AddOn]) -> None:
        """Those that a job needs before its first step, and after it, each in the order of need."""
        new = self.unnamed(dict.fromkeys([*now, *later]))
        self._named = self._named | {add_on: add_on in now for add_on in new}
        warm = {file.path for file, _ in self._service.store.contents()} if new else set()
        unread = [add_on for add_on in new if add_on.path not in warm and not self.is_held(add_on)]
        if unread and self._service.reads_ahead:
            self.on_change()
            for add_on in unread:
                self._reader.read_ahead(add_on, Priority.ADD_ON_NOW if add_on in now else Priority.ADD_ON_LATER)

    def note_opening(self, add_on: AddOn) -> None:
        """By the web UI, before the read."""
        if add_on not in self._opened:
            self._opened.add(add_on)
            self._usage.note_read(add_on)
            self._forget(add_on.path)
            self._dismissed.discard(add_on.path)
            self._passed_over = self._passed_over - {add_on}
            self.on_change()

    def note_handed_out(self, add_on: AddOn, tensors: Iterable[Tensor]) -> None:
        if (largest := max(tensors, key=Tensor.numel, default=None)) is not None:
            self._handed_out[add_on] = largest

    def end_job(self, checkpoint: str | None) -> None:
        """Without a checkpoint, the job has ended early, and shows nothing about habits or about what is held."""
        named, opened, self._named, self._opened = self._named, self._opened, {}, set()
        if named:
            self._service.prefetcher.cancel(lambda job: job.priority.is_for_add_on)
        before = self._passed_over
        if checkpoint is not None:
            self._usage.note_job(checkpoint, {*named, *opened})
            # The web UI soon drops an unused LoRA, and any other add-on for the next one of its role.
            dropped_roles = {LORA, *(add_on.role for add_on in opened)}
            lasting = {add_on for add_on in before if add_on.role not in dropped_roles}
            self._passed_over = lasting | (named.keys() - opened)
        if opened or self._passed_over != before:
            self.on_change()

    def note_preload(self, path: Path) -> None:
        self._preloads = [*(other for other in self._preloads if other != path), path][-_KEPT_PRELOADS:]
        self.on_change()

    def note_eviction(self, path: Path) -> None:
        self._forget(path)
        self._dismissed.add(path)

    def _forget(self, path: Path) -> None:
        self._preloads = [other for other in self._preloads if other != path]
