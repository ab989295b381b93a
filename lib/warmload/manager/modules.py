"""The text encoders and VAE that each checkpoint was last used with, and what those files are now."""

import math
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import CheckpointError
from ..common.state import StateFile
from ..formats.contents import CHECKPOINT, TEXT_ENCODER, Contents, part_of
from ..formats.integrity import require_no_known_damage
from ..formats.quantisation import describe_storage
from ..formats.shards import find_model, merged_stem
from ..formats.weight_file import WeightFile
from ..system.identity import FileIdentity
from ..timing.recorder import Recorder
from .service import Service

FORMAT_VERSION = 1

_KEPT_CHECKPOINTS = 1000
_SECONDS_FOR_A_LOOK = 2

_Paths = dict[str, list[str]]  # By the checkpoint's name, the latest change last.


@dataclass(frozen=True)
class Module:
    """One version of a file that is loaded beside a checkpoint."""

    file: FileIdentity
    contents: Contents
    precision: str
    used_bytes: int  # What it takes in RAM as stored.

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def role(self) -> str:
        return TEXT_ENCODER if self.contents.kind == CHECKPOINT else self.contents.kind

    @property
    def name(self) -> str:
        """Most indexes of shards share one name, so those go by their folder, or their repository in a hub cache."""
        parts = self.path.parts
        first = parts.index("snapshots") - 1 if "snapshots" in parts[2:] else -2
        return merged_stem(Path(*parts[first:])) if self.file.shards else self.path.name


def names_used_as_module(file: WeightFile) -> list[str]:
    """reForge takes a separate text encoder out of another checkpoint."""
    if file.contents.kind == CHECKPOINT:
        return [name for name in file.used_names if part_of(name) == TEXT_ENCODER]
    return file.used_names


class Modules:
    """The remembered modules, and their state file.

    Only paths are stored, since the web UI would load whatever is there now. One that cannot be read is left out, and
    stays remembered in case its drive comes back.
    """

    def __init__(self, service: Service, state_folder: Path) -> None:
        self.file: StateFile[_Paths] = StateFile(state_folder / "modules.json", FORMAT_VERSION, _parse, {})
        self.changes = 0
        self._service = service
        self._paths = {name: tuple(map(Path, paths)) for name, paths in self.file.read().items()}
        self._found: dict[Path, Module | None] = {}
        self._looks: dict[Path, tuple[threading.Thread, float]] = {}  # The latest at each file, and when it began.
        self._lock = threading.Lock()

    def paths_of(self, name: str) -> tuple[Path, ...]:
        return self._paths.get(name, ())

    def of(self, name: str) -> list[Module]:
        """As the last look found them."""
        return [module for path in self.paths_of(name) if (module := self._found.get(path))]

    def remember(self, name: str, paths: Sequence[Path]) -> None:
        paths = tuple(dict.fromkeys(paths))

        def changed(stored: _Paths) -> _Paths:
            others = [(other, each) for other, each in stored.items() if other != name]
            latest = [(name, list(map(str, paths)))] if paths else []
            return dict([*others, *latest][-_KEPT_CHECKPOINTS:])

        if paths != self.paths_of(name):
            self._look_at(paths, max_age_seconds=math.inf)
            self._paths[name] = paths
            self.changes += 1
            self.file.update(changed)

    def rename(self, old_name: str, new_name: str) -> None:
        if paths := self.paths_of(old_name):
            self.remember(new_name, paths)
            self.remember(old_name, ())

    def look_again(self, names: Iterable[str], max_age_seconds: float = 0) -> None:
        """Finds out what these checkpoints' modules are now. A stalled drive is waited for once, and briefly."""
        self._look_at({path for name in names for path in self.paths_of(name)}, max_age_seconds)

    def _look_at(self, paths: Iterable[Path], max_age_seconds: float) -> None:
        looks, now = [], time.monotonic()
        with self._lock:
            for path in paths:
                thread, began = self._looks.get(path, (None, now))
                if thread is None or (now - began >= max_age_seconds and not thread.is_alive()):
                    thread = threading.Thread(target=self._look, args=(path,), name="warmload-module", daemon=True)
                    thread.start()
                    self._looks[path] = thread, now
                looks.append(self._looks[path])
        for thread, began in looks:
            thread.join(max(0, began + _SECONDS_FOR_A_LOOK - time.monotonic()))

    def _look(self, path: Path) -> None:
        earlier, module = self._found.get(path), None
        try:
            file = find_model(path)
            require_no_known_damage(file)
            module = earlier if earlier is not None and earlier.file == file else self._examine(file)
        except (CheckpointError, MemoryError):
            pass  # A load that needs it will say what is wrong.
        if module is not earlier:
            self._found[path] = module
            self._service.prefetcher.failures.pop(path, None)
            self.changes += 1

    def _examine(self, identity: FileIdentity) -> Module:
        file = self._service.open(identity, Recorder("")).file
        if not file.format.is_streamed:
            return Module(identity, file.contents, file.format.name, identity.size)
        names, contents = names_used_as_module(file), file.contents
        quantisation = None if contents.kind == CHECKPOINT else contents.quantisation  # There, the diffusion model's.
        precision = describe_storage(file.header, names, quantisation)
        return Module(identity, contents, precision, sum(file.header.tensors[name].nbytes for name in names))


def _parse(stored: Any) -> _Paths:
    for paths in stored.values():
        if not isinstance(paths, list) or not all(isinstance(path, str) and "\0" not in path for path in paths):
            raise TypeError("The modules are not lists of paths.")
    return dict(stored)
