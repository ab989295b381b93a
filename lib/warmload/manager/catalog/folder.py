"""One look through a models folder. It reads no file but the indexes of shards, and each of those once."""

import heapq
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...common.errors import CheckpointError
from ...convert.output import UNFINISHED
from ...formats.index import RANK_FILE, is_index, shards_in
from ...system.clutter import is_clutter
from ...system.drives import can_write_in, keeps_inodes, real_path
from ...system.identity import FileIdentity, created_ns, listed_marks, stamp_of

Accepts = Callable[[str], bool]  # Is given a file's name.

_UNFINISHED_MARK = ".aria2"  # aria2 gives a download its full size and final name at once.
_RECENT_SECONDS = 24 * 3600


class Found(NamedTuple):
    """A file as a scan has seen it."""

    path: Path
    size: int
    modified_ns: int
    problem: str | None = None
    is_unfinished: bool = False
    shards: tuple["Found", ...] = ()  # Those that are there. The size and the date then cover them all.
    mark: str = ""  # Tells apart files of one size and date, as far as a listing can.
    real: str = ""  # Where its path leads.
    file_id: int = 0  # It outlives a rename. Zero where a listing has none.
    is_in_writable_folder: bool = True

    @property
    def key(self) -> tuple[int, int, int]:
        """What a rename leaves as it is."""
        return self.size, self.modified_ns, self.file_id

    def is_like(self, file: FileIdentity) -> bool:
        """Whether it is that version of that file, under any name, as far as a listing can tell."""
        file_id = file.marks.born_ns if sys.platform == "win32" else file.marks.inode
        return self.version == file.version and (file_id == self.file_id or not (file_id and self.file_id))

    @property
    def version(self) -> tuple[int, int]:
        return self.size, self.modified_ns


@dataclass
class Scan:
    """The result of one look through a folder."""

    files: dict[str, Found] = field(default_factory=dict)  # By the path below the folder, with forward slashes.
    problems: dict[str, str] = field(default_factory=dict)  # By subfolder. The folder itself is "".
    linked_folders: set[str] = field(default_factory=set)  # The real paths that links lead to.
    other_paths: dict[Path, Path] = field(default_factory=dict)  # To a folder, with the path that it was read under.
    linked_files: set[Path] = field(default_factory=set)
    folders_of_linked_files: set[str] = field(default_factory=set)
    unfinished_conversions: set[Path] = field(default_factory=set)
    device: int | None = None
    inode: int | None = None


def scan_folder(folder: Path, accepts: Accepts) -> Scan:
    """Links are followed, and each real folder is read once, under its own name if it has one here.

    In place of a folder it takes a single file.
    """
    scan = Scan()
    try:
        status = folder.stat()
    except OSError as error:
        scan.problems[""] = _why_unreadable(error)
        return scan
    scan.device, scan.inode = status.st_dev, status.st_ino
    if stat.S_ISDIR(status.st_mode):
        _walk(scan, folder, accepts)
        _gather_shards(scan.files)
    else:
        real = real_path(folder)
        scan.files[folder.name] = _found(folder, real, status, has_inodes=keeps_inodes(real))
        scan.folders_of_linked_files.add(os.path.dirname(real))
    return scan


def largest_first(models: Iterable[Found]) -> list[Path]:
    files = [file for model in models for file in model.shards or [model] if file.size and not file.problem]
    return [file.path for file in sorted(files, key=lambda file: -file.size)]


def _gather_shards(files: dict[str, Found]) -> None:
    """An index stands for its shards, and the first rank's file for all the ranks' in its folder."""
    groups: dict[str, list[str]] = {}
    ranks: dict[str, list[str]] = {}
    for name, found in files.items():
        folder, slash, file_name = name.rpartition("/")
        if is_index(file_name):
            groups[name] = [folder + slash + shard for shard in _listed_shards(found)]
        elif RANK_FILE.fullmatch(file_name):
            ranks.setdefault(folder, []).append(name)
    groups |= {min(names): sorted(names) for names in ranks.values()}
    gathered = {}
    for name, names in groups.items():
        shards = tuple(files[shard] for shard in names if shard in files)
        gathered[name] = files[name]._replace(
            size=sum(shard.size for shard in shards),
            modified_ns=max(file.modified_ns for file in (files[name], *shards)),
            is_unfinished=any(shard.is_unfinished for shard in shards),
            shards=shards,
            file_id=0,
            mark=stamp_of(*(file.mark for file in (files[name], *shards))),
        )
    for name in (name for names in groups.values() for name in names):
        files.pop(name, None)
    files |= gathered


def _listed_shards(index: Found) -> tuple[str, ...]:
    try:
        return shards_in(FileIdentity.of(index.path))
    except CheckpointError:  # Its row will say why.
        return ()


class _Subfolder(NamedTuple):
    """A folder that has yet to be read."""

    links: int  # On the way to it.
    prefix: str
    path: Path
    real: str


def _walk(scan: Scan, root: Path, accepts: Accepts) -> None:
    waiting, read = [_Subfolder(0, "", root, real_path(root))], dict[str, Path]()
    while waiting:
        folder = heapq.heappop(waiting)
        if (usual := read.setdefault(folder.real, folder.path)) is not folder.path:
            scan.other_paths[folder.path] = usual
            continue
        if folder.links and os.path.dirname(folder.real) not in read:
            scan.linked_folders.add(folder.real)
        for name in _read(scan, folder, accepts):
            real = real_path(folder.path / name)  # Unlike `is_symlink`, this also sees Windows' junctions.
            links = folder.links + (real != os.path.join(folder.real, name))
            heapq.heappush(waiting, _Subfolder(links, f"{folder.prefix}{name}/", folder.path / name, real))


def _read(scan: Scan, subfolder: _Subfolder, accepts: Accepts) -> list[str]:
    """Returns the names of its subfolders."""
    (_, prefix, folder, real), subfolders = subfolder, []
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing if not is_clutter(entry.name)}
    except OSError as error:
        scan.problems[prefix] = _why_unreadable(error)
        return []
    has_inodes, is_writable = keeps_inodes(real), can_write_in(folder)
    for name, entry in entries.items():
        is_model = accepts(name) or is_index(name)
        try:
            if entry.is_dir():
                subfolders.append(name)
            elif is_model:
                if found := _look_at(scan, folder / name, entry, real, has_inodes=has_inodes):
                    is_unfinished = name + _UNFINISHED_MARK in entries
                    scan.files[prefix + name] = found._replace(
                        is_unfinished=is_unfinished, is_in_writable_folder=is_writable
                    )
            elif UNFINISHED.fullmatch(name):
                scan.unfinished_conversions.add(folder / name)
            elif entry.is_symlink() and not Path(name).suffix:
                entry.stat()  # It may be a folder on a drive that is gone.
        except OSError as error:
            if is_model and entry.is_symlink():
                scan.files[prefix + name] = Found(folder / name, 0, 0, f"{name} is a link to a file that is not there.")
            elif not (is_model and isinstance(error, FileNotFoundError)):
                scan.problems[f"{prefix}{name}{'' if is_model else '/'}"] = _why_unreadable(error)
    return subfolders


def _look_at(scan: Scan, path: Path, entry: os.DirEntry[str], real_folder: str, *, has_inodes: bool) -> Found | None:
    status = entry.stat()  # On Windows it came with the listing, which spares a network share a request.
    if sys.platform == "win32" and time.time() - status.st_mtime < _RECENT_SECONDS:
        status = path.stat()  # The listing lags behind a file that is being written.
    real = os.path.join(real_folder, entry.name)
    if entry.is_symlink():
        real = real_path(path)
        scan.linked_files.add(path)
        has_inodes = keeps_inodes(real)
        scan.folders_of_linked_files.add(os.path.dirname(real))
    return _found(path, real, status, has_inodes=has_inodes) if stat.S_ISREG(status.st_mode) else None


def _found(path: Path, real: str, status: os.stat_result, *, has_inodes: bool) -> Found:
    mark = stamp_of(*listed_marks(real, status, has_inodes=has_inodes))
    file_id = created_ns(status) if sys.platform == "win32" else status.st_ino * has_inodes
    return Found(path, status.st_size, status.st_mtime_ns, mark=mark, real=real, file_id=file_id)


def _why_unreadable(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "It is not there. Check that its drive is connected."
    return f"It cannot be read: {error.strerror or type(error).__name__}."
