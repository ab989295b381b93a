"""The checkpoints in a models folder."""

import os
from pathlib import Path


def list_checkpoints(folder: Path) -> dict[str, Path]:
    """By name: the path below the folder, with forward slashes. Linked folders are followed, once each."""
    found, visited = {}, set()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        for path in (Path(parent, name) for name in files if name.lower().endswith(".safetensors")):
            found[path.relative_to(folder).as_posix()] = path
    return dict(sorted(found.items(), key=lambda item: item[0].casefold()))
