"""Changing the host's list of checkpoints from our threads, while its own may be going through that list."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modules import sd_models

from ..patches import Function


class ListChanges:
    """A reader that meets a change starts again. With a lock, one on a slow drive would hold up the others."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._count = 0

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._lock:
            self._count += 1
            yield

    def read(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        while True:
            with self._lock:
                before = self._count
            try:
                result = original(*args, **kwargs)
            except RuntimeError:
                if self._count == before:
                    raise
            else:
                if self._count == before:
                    return result


LIST_CHANGES = ListChanges()


@contextmanager
def sparing_aliases(info: Any) -> Iterator[None]:
    """An entry that is registered takes all its aliases, also a short name that has so far chosen another file."""
    aliases = sd_models.checkpoint_aliases
    owners = {alias: aliases[alias] for alias in {*info.ids} - {info.name, info.title} if alias in aliases}
    taken = {alias: owner for alias, owner in owners.items() if owner.filename != info.filename}
    yield
    aliases.update({alias: owner for alias, owner in taken.items() if is_listed(owner)})


def is_listed(info: Any) -> bool:
    return info in list(sd_models.checkpoints_list.values())
