"""One path for a file that links make reachable under several."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path


class Links:
    """The other paths in a list's folders, each with the one that the list uses. It asks no drive."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._usual: dict[str, str] = {}

    def replace(self, usual: Mapping[Path, Path]) -> None:
        """Of files and of folders."""
        self._usual = {str(other): str(path) for other, path in usual.items()}

    def resolve(self, path: Path) -> Path:
        if not (usual := self._usual):
            return path
        resolved = ""
        for part in path.parts:
            resolved = usual.get(joined := os.path.join(resolved, part), joined)
        return Path(resolved)

    def name_of(self, path: Path) -> str | None:
        """Below the first folder that holds it. A "folder" may be a single file."""
        folder = next((folder for folder in self._folders if path.is_relative_to(folder)), None)
        return None if folder is None else path.name if path == folder else path.relative_to(folder).as_posix()


LINKS_IN_USE: list[Links] = []  # Of the lists that are being kept current.


def usual_path(path: Path) -> Path:
    """As of the latest scan, so it may lead to another file by now."""
    return next((usual for links in LINKS_IN_USE[:] if (usual := links.resolve(path)) != path), path)


def usual_name(path: Path) -> str | None:
    """None unless a list has the file under another path."""
    return next((links.name_of(usual) for links in LINKS_IN_USE[:] if (usual := links.resolve(path)) != path), None)
