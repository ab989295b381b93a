"""Which file a name stands for, and which name a file goes by, across several models folders."""

from collections.abc import Mapping
from pathlib import Path

from .folder import Found, Scan
from .watch import FolderWatch

Candidates = dict[str, list[tuple[FolderWatch, Found]]]  # By name. As in the hosts, the last hides the others.


def one_name_each(scans: Mapping[FolderWatch, Scan]) -> tuple[Candidates, dict[Path, Path]]:
    """Also each other path to a file or a folder, with the usual one."""
    by_name: Candidates = {}
    claimed: set[Path] = set()
    for watch, scan in scans.items():  # Of two folders that hold one path, the first names it.
        for name, found in scan.files.items():
            if found.path not in claimed:
                by_name.setdefault(name, []).append((watch, found))
        claimed.update(found.path for found in scan.files.values())

    def rank(name: str) -> tuple[bool, int, str]:
        watch, found = by_name[name][-1]
        return found.path in scans[watch].linked_files, watches.index(watch), name

    watches, usual, candidates = list(scans), dict[object, Path](), Candidates()
    other_paths = {other: path for scan in scans.values() for other, path in scan.other_paths.items()}
    for name in sorted(by_name, key=rank):
        *hidden, (watch, found) = by_name[name]
        path = usual.setdefault(content := _content_of(found), found.path)
        if hidden or path is not found.path:  # Paths are slow to compare, and there may be ten thousand.
            others = (each for _, each in by_name[name] if each.path != path and _content_of(each) == content)
            other_paths |= {each.path: path for each in others}
        if path is found.path:
            candidates[name] = [*(each for each in hidden if each[1].path not in other_paths), (watch, found)]
    return candidates, other_paths


def _content_of(found: Found) -> object:
    return found.real or found.path, found.path.suffix.lower(), *(shard.real for shard in found.shards)
