"""How often each add-on is read, how slowly, and with which checkpoints. It outlives a restart."""

import threading
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ...common.state import StateFile
from ...store.worth import HARD_DISK_SPEED, decayed, worth_of
from ...system.identity import FileIdentity
from ..roles import TITLES, AddOn

FORMAT_VERSION = 1

_KEPT_FILES = 500
_KEPT_CHECKPOINTS = 8  # For each file.
_HABIT = 0.7  # What is left of an add-on's share after each later job with the same checkpoint.
_USUAL_SHARE = 0.25
_LEAST_SHARE = 0.05


@dataclass(frozen=True)
class Use:
    """What is known of one add-on."""

    role: str
    reads: float = 0.0  # By the web UI, decayed up to `at`.
    at: float = 0.0
    speed: float = 0.0  # Of its storage, in bytes a second, if that is slow.
    sound_stamp: str = ""  # Of the version that has been read through, and has no holes.
    family: str = ""  # Of a LoRA.
    shares: dict[str, float] = field(default_factory=dict)  # Of the latest jobs with each checkpoint.


class Usage:
    """The `Use` of each add-on, and their state file. Readers need no lock, since `_uses` is replaced whole."""

    def __init__(self, state_folder: Path) -> None:
        self.file: StateFile[dict[Path, Use]] = StateFile(state_folder / "add-ons.json", FORMAT_VERSION, _parse, {})
        self._uses = self.file.read()
        self._unsaved: set[Path] = set()
        self._lock = threading.Lock()

    def of(self, add_on: AddOn) -> Use:
        return self._uses.get(add_on.path) or Use(add_on.role)

    def is_sound(self, file: FileIdentity) -> bool:
        return (use := self._uses.get(file.path)) is not None and use.sound_stamp == file.stamp

    def note(self, add_on: AddOn, **facts: Any) -> None:
        with self._lock:
            self._put({add_on.path: replace(self.of(add_on), **facts)})

    def note_read(self, add_on: AddOn) -> None:
        use, now = self.of(add_on), time.time()
        self.note(add_on, reads=1 + decayed(use.reads, now - use.at), at=now)

    def note_job(self, checkpoint: str, add_ons: Collection[AddOn]) -> None:
        with self._lock:
            named = {add_on.path: self.of(add_on) for add_on in add_ons}
            uses = {path: use for path, use in self._uses.items() if checkpoint in use.shares} | named
            self._put({path: _with_job(use, checkpoint, is_named=path in named) for path, use in uses.items()})

    def usual_with(self, checkpoint: str) -> list[AddOn]:
        """Those on slow storage. The others are worth no read."""
        uses = self._uses.items()
        return [AddOn(u.role, path) for path, u in uses if u.speed and u.shares.get(checkpoint, 0) >= _USUAL_SHARE]

    def slow(self) -> list[Path]:
        """The latest first."""
        return [path for path, use in sorted(self._uses.items(), key=lambda item: -item[1].at) if use.speed]

    def worths(self, due: Collection[Path] = ()) -> dict[Path, float]:
        """The reads that are `due` count already. A file that has yet to be read is taken to be on a hard disk."""
        uses, now = dict.fromkeys(due, Use("")) | self._uses, time.time()
        return {
            path: worth_of(
                decayed(use.reads, now - use.at) + (path in due), use.speed if use.sound_stamp else HARD_DISK_SPEED
            )
            for path, use in uses.items()
        }

    def save(self) -> None:
        with self._lock:
            news, self._unsaved = {path: self._uses[path] for path in self._unsaved & self._uses.keys()}, set()
        if news:
            self.file.update(lambda stored: {str(path): asdict(use) for path, use in _latest(stored | news).items()})

    def _put(self, uses: dict[Path, Use]) -> None:
        if changed := {path: use for path, use in uses.items() if use != self._uses.get(path)}:
            self._uses = _latest({path: use for path, use in self._uses.items() if path not in changed} | changed)
            self._unsaved.update(changed)


def _with_job(use: Use, checkpoint: str, *, is_named: bool) -> Use:
    share = round(use.shares.get(checkpoint, 0) * _HABIT + (1 - _HABIT) * is_named, 2)  # Rounded, it comes to rest.
    others = [(name, each) for name, each in use.shares.items() if name != checkpoint]
    return replace(use, shares=dict([*others, *[(checkpoint, share)] * (share >= _LEAST_SHARE)][-_KEPT_CHECKPOINTS:]))


def _latest(uses: dict[Path, Use]) -> dict[Path, Use]:
    if len(uses) <= _KEPT_FILES:
        return uses
    return dict(sorted(uses.items(), key=lambda item: item[1].at or time.time())[-_KEPT_FILES:])


def _parse(stored: Any) -> dict[Path, Use]:
    uses = {Path(path): Use(**fields) for path, fields in stored.items()}
    for path, use in uses.items():
        are_numbers = all(0 <= number < 1e15 for number in (use.reads, use.at, use.speed, *use.shares.values()))
        if not are_numbers or use.role not in TITLES or not isinstance(use.family, str) or "\0" in str(path):
            raise ValueError(path)
    return uses
