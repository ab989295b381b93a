"""Whether a model deserves the room of others."""

from enum import Enum, auto
from typing import NamedTuple

from ..system.identity import FileIdentity

_REMEMBERED_FILES = 256


class Claim(Enum):
    """What a new entry may push out. None pushes out a pinned model."""

    ORDINARY = auto()  # The least recently used, unless a running job or a rotation needs them sooner.
    INSISTENT = auto()  # The least recently used: the user has asked for this model.


class _Use(NamedTuple):
    """When a file was last loaded, and after which."""

    time: int
    after: FileIdentity | None


class Uses:
    """The order of recent loads, including those of models that are no longer in RAM.

    In a rotation of more models than fit, the least recently used is the very one that is needed
    next. So a model that returns in its old turn leaves alone whatever was used since its last
    one. Once the user moves on, the kept models go unused for a whole round, and lose that shelter.
    """

    def __init__(self) -> None:
        self._clock = 0
        self._uses: dict[FileIdentity, _Use] = {}  # Oldest first.
        self._latest: FileIdentity | None = None

    def __contains__(self, file: FileIdentity) -> bool:
        return file in self._uses

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def record(self, file: FileIdentity) -> None:
        earlier = self._uses.pop(file, None)
        self._uses[file] = _Use(self.tick(), earlier.after if earlier and file == self._latest else self._latest)
        self._latest = file
        if len(self._uses) > _REMEMBERED_FILES:
            del self._uses[next(iter(self._uses))]

    def forget(self, file: FileIdentity) -> None:
        self._uses.pop(file, None)

    def comes_round_sooner(self, last_used: int, *, than: FileIdentity) -> bool:
        use = self._uses.get(than)
        return use is not None and use.after == self._latest and last_used > use.time
