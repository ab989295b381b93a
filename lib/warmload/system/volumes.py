"""The fast local drives on which this user could keep files."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import drives

_DISK_FILE_SYSTEMS = {"ext4", "xfs", "btrfs", "f2fs", "zfs", "apfs", "hfs", "ntfs", "ntfs3", "refs"}


class FastVolume(NamedTuple):
    """A folder on a drive of its own."""

    folder: Path
    storage: drives.Storage
    free_bytes: int


def fast_volumes() -> list[FastVolume]:
    """Known SSDs first, and then by their room. It writes nothing, and asks no hard disk and no server."""
    found: dict[int, FastVolume] = {}
    for folder in _places():
        with suppress(OSError):
            storage = drives.storage_of(place := nearest_existing(folder))
            is_fast = storage.kind in (drives.SSD, drives.UNKNOWN) and storage.sends_events
            if is_fast and place.is_dir() and drives.can_write_in(place):
                found.setdefault(place.stat().st_dev, FastVolume(folder, storage, shutil.disk_usage(place).free))
    return sorted(found.values(), key=lambda volume: (volume.storage.kind != drives.SSD, -volume.free_bytes))


def nearest_existing(folder: Path) -> Path:
    return next((path for path in (folder, *folder.parents) if os.path.lexists(path)), folder)


def _places() -> Iterator[Path]:
    usual = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
    profile = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    yield Path(profile or os.path.expanduser(usual), "warmload-staging").absolute()
    for folder, file_system, options in drives.mounts():
        if file_system.lower() in _DISK_FILE_SYSTEMS and not {"ro", "remote", "removable"} & set(options.split(",")):
            yield Path(folder, "warmload-staging")
