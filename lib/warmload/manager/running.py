"""What has become of the running model's file."""

from enum import Enum
from pathlib import Path
from typing import NamedTuple

from ..system.clutter import is_clutter
from ..system.identity import FileIdentity
from .catalog.catalog import Catalog, Model


class Fate(Enum):
    """Each value follows "Its file"."""

    UNCHANGED = ""
    RENAMED = "has been renamed"
    REPLACED = "has been replaced"
    UNAVAILABLE = "is unavailable"
    GONE = "has gone"


class Running(NamedTuple):
    """The model that the host has loaded."""

    name: str  # At its load.
    fate: Fate
    model: Model | None  # The entry of the very file that was loaded.

    @property
    def remark(self) -> str:
        if self.fate is Fate.UNCHANGED:
            return ""
        new_name = f" to {self.model.name}" if self.model and self.fate is Fate.RENAMED else ""
        return f"Its file {self.fate.value}{new_name}."


def running_at(path: Path, loaded: FileIdentity | None, catalog: Catalog) -> Running:
    """It asks no drive. `loaded` is unknown for a model that the web UI has loaded by itself."""
    name, models = catalog.links.name_of(path), catalog.models
    model = models.get(name or "")
    is_listed = name is not None and catalog.is_scanned and not any(map(is_clutter, name.split("/")))
    if name is None or not is_listed or (model is not None and model.path != path):
        return Running(name or path.name, Fate.UNCHANGED, model if model and model.path == path else None)
    if model is not None and model.found.problem:
        return Running(name, Fate.UNAVAILABLE, model)
    if model is not None and (loaded is None or model.found.is_like(loaded)):
        return Running(name, Fate.UNCHANGED, model)
    successors = (each for each in models.values() if path in each.earlier_paths)
    if renamed := next((each for each in successors if loaded is None or each.found.is_like(loaded)), None):
        return Running(name, Fate.RENAMED, renamed)
    return Running(name, Fate.GONE if model is None else Fate.REPLACED, None)
