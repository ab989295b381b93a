"""Remembering the files in which a read has found a hole, so that none is read again to find it."""

import threading
from pathlib import Path
from typing import Any, NamedTuple

from ..common.state import StateFile
from ..system.identity import FileIdentity

FORMAT_VERSION = 1
_KEPT_FILES = 1000


class Damage(NamedTuple):
    """The damage that was found in one version of a file."""

    size: int
    modified_ns: int
    stamp: str
    message: str
    zeros_at: int | None  # Where the hole begins. None in a pickle, which only a web UI can unpack.


class KnownDamage:
    """The damaged files by path. They are remembered across restarts once `keep_in` has named a folder."""

    def __init__(self) -> None:
        self._file: StateFile[dict[str, Damage]] | None = None
        self._known: dict[str, Damage] = {}  # Replaced whole, so readers need no lock.
        self._lock = threading.Lock()

    def keep_in(self, state_folder: Path) -> StateFile[dict[str, Damage]]:
        with self._lock:
            self._file = StateFile(state_folder / "damaged.json", FORMAT_VERSION, _parse, {})
            self._known = self._file.read() | self._known
            return self._file

    def of(self, path: Path, size: int, modified_ns: int) -> Damage | None:
        damage = self._known.get(str(path)) if self._known else None
        return damage if damage is not None and (damage.size, damage.modified_ns) == (size, modified_ns) else None

    def add(self, file: FileIdentity, message: str, zeros_at: int | None) -> None:
        self._change(file.path, Damage(file.size, file.modified_ns, file.stamp, message, zeros_at))

    def forget(self, path: Path) -> None:
        self._change(path, None)

    def _change(self, path: Path, damage: Damage | None) -> None:
        def changed(known: dict[str, Damage]) -> dict[str, Damage]:
            others = [(name, each) for name, each in known.items() if name != str(path)]
            if damage is None:
                return dict(others)
            return dict(others[-_KEPT_FILES:]) | {str(path): damage}

        with self._lock:
            self._known = changed(self._known)
            if self._file is not None:
                self._file.update(changed)


def _parse(rows: Any) -> dict[str, Damage]:
    return {
        path: Damage(int(size), int(modified_ns), str(stamp), str(message), None if zeros_at is None else int(zeros_at))
        for path, (size, modified_ns, stamp, message, zeros_at) in rows.items()
    }


KNOWN_DAMAGE = KnownDamage()
