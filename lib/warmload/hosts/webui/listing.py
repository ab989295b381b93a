"""Keeping the host's list of checkpoints current, one entry at a time.

The host's own `list_models` rereads every file and replaces every entry, the running model's too.
"""

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modules import call_queue, sd_models, shared

from ...formats.index import is_index
from ...manager.catalog.catalog import Model
from ...system.links import usual_name, usual_path
from .list_changes import LIST_CHANGES, sparing_aliases

_TURN_SECONDS = 0.3


def path_of(info: Any) -> Path:
    return usual_path(_own_path(info))


def path_of_module(filename: str) -> Path:
    """A module in shards is listed under an alias below its index."""
    path = Path(filename).absolute()
    return usual_path(path.parent if is_index(path.parent.name) else path)


def own_name(info: Any) -> str:
    return str(info.name).replace("\\", "/")


def listed_name(info: Any) -> str:
    """Ours. The host has an entry for each path that leads to a file."""
    return usual_name(_own_path(info)) or own_name(info)


def listed() -> dict[Path, Any]:
    return {_own_path(info): info for info in list(sd_models.checkpoints_list.values())}


def entry_at(path: Path) -> Any:
    """The host may list the file only under another path."""
    entries = listed()
    return entries.get(path) or next((info for own, info in entries.items() if usual_path(own) == path), None)


def _own_path(info: Any) -> Path:
    return Path(info.filename).absolute()


class Listing:
    """The host's list of checkpoints, as far as it has followed the catalog."""

    def __init__(self, in_use: Callable[[], Collection[Path | None]]) -> None:
        self._in_use = in_use
        self._followed: dict[Path, object] = {}  # The version of each file that the host lists.

    def follow(self, models: Mapping[str, Model]) -> bool:
        """False if something is left for later. An entry in use stays, or the host would fall back to another."""
        now, in_use = {model.path: model for model in models.values()}, self._in_use()
        changed = [model for path, model in now.items() if self._followed.get(path) != _version(model)]
        kept = {*now, *in_use, *(path for model in models.values() for path in model.namesakes)}
        gone = {path for path in self._followed if path not in kept and usual_path(path) not in kept}
        if not (changed or gone):
            return True
        if shared.state.job:
            return False
        entries, deadline, is_done = listed(), time.monotonic() + _TURN_SECONDS, True
        for path, entry in entries.items() if gone else ():
            if (path in gone or usual_path(path) in gone) and not self._exchange(entry, None):
                return False
        for path in gone:
            del self._followed[path]
        for model in changed:
            old = entries.get(model.path)
            if old is not None and model.path not in self._followed:
                self._followed[model.path] = _version(model)  # The host has listed it by itself.
            elif _is_ready(model) and (old is None or model.path not in in_use):
                if time.monotonic() > deadline:
                    return False
                if (new := _entry_for(model.path)) is None:
                    is_done = False
                    continue
                if not self._exchange(old, new):
                    return False
                self._followed[model.path] = _version(model)
        return is_done

    def _exchange(self, old: Any, new: Any) -> bool:
        with _between_jobs() as is_free:
            # Asked again, since a switch may have ended meanwhile.
            if not is_free or (old is not None and _own_path(old) in self._in_use()):
                return False
            with LIST_CHANGES.changing():
                if new is not None:
                    _register(new)
                _unregister((old or new).filename, new)
        return True


def _version(model: Model) -> object:
    return model.found.version, model.found.mark


def _is_ready(model: Model) -> bool:
    is_hidden = not shared.opts.data.get("list_hidden_files", True) and f"{os.sep}." in str(model.path.parent)
    is_readable = model.facts is not None and not model.facts.may_pass and not model.found.problem
    return is_readable and not (model.found.shards or is_index(model.path.name) or model.is_incomplete or is_hidden)


def _entry_for(path: Path) -> Any:
    """None while another program holds the file."""
    try:
        path.open("rb").close()  # The host would print a traceback first.
        return sd_models.CheckpointInfo(str(path))
    except OSError:
        return None


@contextmanager
def _between_jobs() -> Iterator[bool]:
    is_free = call_queue.queue_lock.acquire(blocking=False)
    try:
        yield is_free
    finally:
        if is_free:
            call_queue.queue_lock.release()


def _register(info: Any) -> None:
    """The host appends, so the entries that belong after it are moved there."""
    entries = sd_models.checkpoints_list
    others = list(entries.items())
    with sparing_aliases(info):
        info.register()
    first_later = next((index for index, (_, other) in enumerate(others) if _order(other) > _order(info)), len(others))
    for title, other in others[first_later:]:
        if entries.get(title) is other:
            entries[title] = entries.pop(title)


def _order(info: Any) -> tuple[str, str]:
    return os.path.split(str(info.name).casefold())


def _unregister(filename: str, successor: Any) -> None:
    """Its titles stay aliases, since an open page may still choose one, and the host would then take any model."""
    entries, aliases = sd_models.checkpoints_list, sd_models.checkpoint_aliases

    def keys_in(table: dict[str, Any]) -> set[str]:
        return {key for key, entry in list(table.items()) if entry.filename == filename and entry is not successor}

    for title in keys_in(entries):
        del entries[title]
    for alias in keys_in(aliases):
        heir = next((other for other in list(entries.values()) if alias in other.ids), None)
        if successor is not None and alias.endswith("]"):
            aliases[alias] = successor
        elif heir is not None:  # Two files may share an alias, such as a hash.
            aliases[alias] = heir
        elif successor is not None:  # The hash of the earlier file.
            del aliases[alias]
