"""The names of the pinned models. One whose file is gone stays, since its drive may come back."""

import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..common.state import StateFile
from .catalog.catalog import Model
from .roles import CHECKPOINT, file_of

FORMAT_VERSION = 1

_Versions = dict[str, tuple[int, int]]  # By name.


class Pins:
    """The pinned names, and their state files."""

    def __init__(self, state_folder: Path, role: str = CHECKPOINT) -> None:
        self.file: StateFile[list[str]] = StateFile(state_folder / file_of(role, "pins"), FORMAT_VERSION, _parse, [])
        self.names = tuple(self.file.read())  # The oldest first.
        self._gone_file: StateFile[_Versions] = StateFile(
            state_folder / file_of(role, "gone-pins"), FORMAT_VERSION, _parse_versions, {}
        )
        self._gone = self._gone_file.read() if self.names else {}
        self._lock = threading.RLock()

    def change(self, *, add: Collection[str] = (), remove: Collection[str] = ()) -> None:
        def changed(names: Collection[str]) -> list[str]:
            return [name for name in dict.fromkeys([*names, *add]) if name not in remove]

        with self._lock:
            self.names = tuple(changed(self.names))
            self.file.update(changed)
            self._note_gone({name: each for name, each in self._gone.items() if name not in (*add, *remove)})

    def follow(self, before: Mapping[str, Model], after: Mapping[str, Model], renamed: Mapping[str, str]) -> None:
        """A pin passes to a file that replaces its own, but not to one that later takes a name that was left free."""
        with self._lock:
            if moved := {name: renamed[name] for name in self.names if name in renamed}:
                self.change(add=list(moved.values()), remove=moved.keys() - moved.values())
            back = {name for name in self._gone if name in after and not after[name].is_incomplete}
            if others := [name for name in back if after[name].found.version != self._gone[name]]:
                self.change(remove=others)
            left = {name: before[name].found.version for name in self.names if name in before and name not in after}
            self._note_gone({name: each for name, each in (left | self._gone).items() if name not in back})

    def _note_gone(self, gone: _Versions) -> None:
        if gone != self._gone:
            self._gone = gone
            self._gone_file.update(lambda stored: gone)


def _parse(names: Any) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError("The pins are not a list of names.")
    return names


def _parse_versions(stored: Any) -> _Versions:
    return {name: (int(size), int(modified_ns)) for name, (size, modified_ns) in stored.items()}
