"""The folder and the limit, as a user types them."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..common.units import parse_gigabytes
from ..system.drives import real_path
from ..system.stalls import if_responsive

DEFAULT_LIMIT_GB = 50

_REAL_PATHS: dict[Path, Path] = {}


def parse_staging(folder: object, limit: object, models_folders: Iterable[Path]) -> tuple[Path | None, int]:
    """Raises ValueError. No folder means no staging."""
    text = str(folder or "").strip().strip('"')  # Explorer's "Copy as path" adds the quotes.
    if not text:
        return None, 0
    if (limit_bytes := parse_gigabytes(str(limit))) is None:
        raise ValueError(f"The staging limit {limit!r} is not a number of gigabytes, such as {DEFAULT_LIMIT_GB}.")
    if not text.isprintable():
        raise ValueError("The staging folder's name holds a line break or a control character.")
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if any(path.is_relative_to(models) or _real(path).is_relative_to(_real(models)) for models in models_folders):
        raise ValueError("The staging folder is inside a models folder, where its copies would be listed as models.")
    return path, limit_bytes


def _real(folder: Path) -> Path:
    """The settings are read before each load, which must not wait for a slow drive. A late answer serves the next."""
    if folder not in _REAL_PATHS:
        _REAL_PATHS[folder] = folder
        if_responsive(lambda: _REAL_PATHS.update({folder: Path(real_path(folder))}))
    return _REAL_PATHS[folder]
