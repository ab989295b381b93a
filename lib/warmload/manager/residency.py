"""Which of a model's files are in RAM, at one moment."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..store.ram import Holding
from .catalog.catalog import Model
from .modules import Module, Modules
from .service import Service


class FileState(NamedTuple):
    """One file of a model, and how much of it is in RAM."""

    path: Path
    used_bytes: int  # What all of it takes in the cache. A load may have kept it narrower than it is stored.
    ram_bytes: int
    is_cached: bool
    is_held: bool  # By the running model, from which the next switch keeps it.

    @property
    def is_warm(self) -> bool:
        return self.is_cached or self.is_held


def used_bytes(files: Iterable[FileState]) -> int:
    """A file that several models share counts once."""
    sizes: dict[Path, int] = {}
    for file in files:
        sizes[file.path] = max(file.used_bytes, sizes.get(file.path, 0))
    return sum(sizes.values())


class Residency:
    """A snapshot of the cache and the running model, which says where each file of a model is."""

    def __init__(self, service: Service, modules: Modules) -> None:
        self._modules = modules
        self._held = service.held_files
        self._holdings: dict[Path, list[Holding]] = {}
        for holding in service.store.holdings():
            if not holding.is_filling:
                self._holdings.setdefault(holding.file.path, []).append(holding)

    def files_of(self, model: Model) -> list[FileState]:
        """The checkpoint first."""
        return [self.of_checkpoint(model), *map(self.of_module, self._modules.of(model.name))]

    def is_warm(self, model: Model) -> bool:
        return all(file.is_warm for file in self.files_of(model))

    def of_checkpoint(self, model: Model) -> FileState:
        holdings = self._holdings.get(model.path, ())
        own = [each for each in holdings if each.file.version == model.found.version and not each.is_encoder_only]
        return _state(model.path, model.facts.used_bytes if model.facts else 0, own, is_held=False)

    def of_module(self, module: Module) -> FileState:
        own = [each for each in self._holdings.get(module.path, ()) if each.file == module.file]
        return _state(module.path, module.used_bytes, own, is_held=module.file in self._held)


def _state(path: Path, stored_bytes: int, holdings: list[Holding], *, is_held: bool) -> FileState:
    whole = [holding.nbytes for holding in holdings if holding.is_warm]
    ram_bytes = min(whole) if whole else max((holding.nbytes for holding in holdings), default=0)
    return FileState(path, ram_bytes if whole else stored_bytes, ram_bytes, bool(whole), is_held)
