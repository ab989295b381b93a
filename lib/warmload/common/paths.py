"""Following links, where the system allows."""

import os
from pathlib import Path


def real_path(path: Path | str) -> str:
    """On Windows `realpath` raises for some RAM disks, network drives and long paths, which can still be read."""
    try:
        return os.path.realpath(path)
    except OSError:
        return os.path.abspath(path)
