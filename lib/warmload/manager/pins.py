"""The names of the pinned models. One whose file is gone stays, since its drive may come back."""

import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..common.state import StateFile
from .roles import CHECKPOINT, file_of

FORMAT_VERSION = 1


class Pins:
    """The pinned names, and their state file."""

    def __init__(self, state_folder: Path, role: str = CHECKPOINT) -> None:
        self.file: StateFile[list[str]] = StateFile(state_folder / file_of(role, "pins"), FORMAT_VERSION, _parse, [])
        self.names = tuple(self.file.read())  # The oldest first.
        self._lock = threading.Lock()

    def change(self, *, add: Collection[str] = (), remove: Collection[str] = ()) -> None:
        def changed(names: Collection[str]) -> list[str]:
            return [name for name in dict.fromkeys([*names, *add]) if name not in remove]

        with self._lock:
            self.names = tuple(changed(self.names))
            self.file.update(changed)


def _parse(names: Any) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError("The pins are not a list of names.")
    return names
