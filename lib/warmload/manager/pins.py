"""The names of the pinned models. One whose file is gone stays, since its drive may come back."""

import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..common.state import StateFile
from .catalog.catalog import Model
from .roles import CHECKPOINT, file_of

FORMAT_VERSION = 1


class _PinnedFile(NamedTuple):
    """The file that a pin was last seen with."""

    size: int
    modified_ns: int
    has_gone: bool

    def is_usurped_by(self, model: Model) -> bool:
        """Whether another file has taken the name that this one left free."""
        return self.has_gone and (self.size, self.modified_ns) != model.found.version


_Files = dict[str, _PinnedFile]  # By name.


class Pins:
    """The pinned names, and their state files."""

    def __init__(self, state_folder: Path, role: str = CHECKPOINT) -> None:
        self.file: StateFile[list[str]] = StateFile(state_folder / file_of(role, "pins"), FORMAT_VERSION, _parse, [])
        self.names = tuple(self.file.read())  # The oldest first.
        self._store: StateFile[_Files] = StateFile(
            state_folder / file_of(role, "pinned-files"), FORMAT_VERSION, _parse_files, {}
        )
        self._files = self._store.read() if self.names else {}
        self._lock = threading.RLock()

    def change(self, *, add: Collection[str] = (), remove: Collection[str] = ()) -> None:
        def changed(names: Collection[str]) -> list[str]:
            return [name for name in dict.fromkeys([*names, *add]) if name not in remove]

        with self._lock:
            self.names = tuple(changed(self.names))
            self.file.update(changed)
            self._note({name: file for name, file in self._files.items() if name not in (*add, *remove)})

    def add(self, model: Model) -> None:
        """With its file, which may go before the next check."""
        with self._lock:
            self.change(add=[model.name])
            self._note(self._files | {model.name: _PinnedFile(*model.found.version, has_gone=False)})

    def rename(self, renamed: Mapping[str, str]) -> None:
        with self._lock:
            if moved := {name: renamed[name] for name in self.names if name in renamed}:
                self.change(add=list(moved.values()), remove=moved.keys() - moved.values())

    def among(self, models: Mapping[str, Model]) -> list[Model]:
        """The pinned ones, the oldest first. `check_files` may not have seen these models yet."""
        files = self._files  # Before the names: a pin that ends loses its name first.
        listed = [model for name in self.names if (model := models.get(name))]
        return [model for model in listed if not ((file := files.get(model.name)) and file.is_usurped_by(model))]

    def check_files(self, models: Mapping[str, Model]) -> None:
        """A pin passes to a file that replaces its own, but not to one that later takes a name that was left free."""
        with self._lock:
            files, taken = dict(self._files), []
            for name in self.names:
                model, earlier = models.get(name), files.get(name)
                if model is None and earlier is not None:
                    files[name] = earlier._replace(has_gone=True)
                elif model is not None and model.facts is not None and not (model.found.problem or model.is_incomplete):
                    if earlier and earlier.is_usurped_by(model):
                        taken.append(name)
                    else:
                        files[name] = _PinnedFile(*model.found.version, has_gone=False)
            self._note(files)
            if taken:
                self.change(remove=taken)

    def _note(self, files: _Files) -> None:
        if files != self._files:
            self._files = files
            self._store.update(lambda stored: files)


def _parse(names: Any) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError("The pins are not a list of names.")
    return names


def _parse_files(stored: Any) -> _Files:
    return {name: _PinnedFile(int(size), int(date), bool(has_gone)) for name, (size, date, has_gone) in stored.items()}
