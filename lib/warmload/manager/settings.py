"""The settings that the tab can change, as a user types them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..common.console import printable
from ..common.errors import quoted
from ..common.typed import parse_gigabytes, parse_path
from ..store.budget import AUTOMATIC, parse_budget
from ..system.drives import real_path
from ..system.stalls import if_responsive
from .service import Service

SELECTION = "sd_model_checkpoint"
RAM_BUDGET = "warmload_ram_budget"
STAGING_FOLDER = "warmload_staging_folder"
STAGING_LIMIT = "warmload_staging_limit"
DEFAULT_LIMIT_GB = 50
DEFAULTS = {RAM_BUDGET: AUTOMATIC, STAGING_FOLDER: "", STAGING_LIMIT: str(DEFAULT_LIMIT_GB)}

_REAL_PATHS: dict[Path, Path] = {}


def apply(
    values: Mapping[str, str], service: Service, models_folders: Iterable[Path], host_name: str = ""
) -> list[str]:
    """Returns a notice for each value that cannot be used."""
    problems = []
    try:
        service.store.chosen_budget_bytes = parse_budget(values[RAM_BUDGET])
    except ValueError as error:
        service.store.chosen_budget_bytes = None
        problems.append(f"{error} The automatic budget applies.")
    folder = values[STAGING_FOLDER] if service.store.is_enabled else ""
    try:
        service.stage_in(*parse_staging(folder, values[STAGING_LIMIT], models_folders), host_name=host_name)
    except ValueError as error:
        service.stage_in(None)
        problems.append(f"{error} Nothing is staged.")
    return problems


def parse_staging(
    folder: object, limit: object, models_folders: Iterable[Path], *, must_be_absolute: bool = False
) -> tuple[Path | None, int]:
    """Raises ValueError. No folder means no staging."""
    if not (text := str(folder or "")).strip().strip('"'):
        return None, 0
    path = parse_path(text)
    if (limit_bytes := parse_gigabytes(str(limit), subject := f"The staging limit {quoted(limit)}")) is None:
        raise ValueError(f"{subject} is not a number of gigabytes, such as {DEFAULT_LIMIT_GB}.")
    if printable(str(path)) != str(path):
        raise ValueError("The staging folder's name holds a line break or a control character.")
    if must_be_absolute and not path.is_absolute():
        raise ValueError("Give the staging folder's whole path, beginning with its drive or a slash.")
    path = Path(os.path.abspath(path))
    if any(path.is_relative_to(models) or _real(path).is_relative_to(_real(models)) for models in models_folders):
        raise ValueError("The staging folder is inside a models folder, where its copies would be listed as models.")
    return path, limit_bytes


def _real(folder: Path) -> Path:
    """The settings are read before each load, which must not wait for a slow drive. A late answer serves the next."""
    if folder not in _REAL_PATHS:
        _REAL_PATHS[folder] = folder
        if_responsive(lambda: _REAL_PATHS.update({folder: Path(real_path(folder))}))
    return _REAL_PATHS[folder]
