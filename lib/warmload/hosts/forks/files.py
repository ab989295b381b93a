"""The files of one selection: a checkpoint, and the VAE and text encoders chosen beside it."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ...common.errors import CheckpointError
from ...formats.contents import Contents, identify, part_of, refuse_add_ons, used_names
from ...formats.foreign import is_gguf, is_safetensors
from ...formats.packed import require_plausible
from ...loader.hashing import HashJob
from ...loader.load import Load
from ...loader.reading import read_ahead
from ...manager.service import Service
from ...system.identity import FileIdentity
from ...system.memory import measure_memory
from ...timing.recorder import Recorder
from ..webui.pickles import read_pickle
from .sharded import identity_of

HostReader = Callable[[str], Any]


class ModelFile:
    """Creating one checks it. It has no `load` if it is GGUF, or a pickle for which no reader is given."""

    def __init__(self, filename: str, recorder: Recorder, service: Service, reader: HostReader | None) -> None:
        self.identity = identity_of(filename)
        self.name = os.path.basename(filename)
        self.load: Load | None = None
        self.hash_job: HashJob | None = None
        self._recorder = recorder
        self._service = service
        self.shapes: dict[str, tuple[int, ...]] = {}
        if is_gguf(filename):
            require_plausible(self.identity.path)
            self.shapes = _gguf_shapes(self.identity)
        elif is_safetensors(filename):
            self.load = service.open(self.identity, recorder)
        elif reader is not None:
            self.load = service.open(
                self.identity, recorder, partial(read_pickle, self.identity.path, partial(reader, filename))
            )
        elif not self.is_warm and not service.is_staged(self.identity):
            require_plausible(self.identity.path)
        self.names: list[str] = []  # Those that a host may use, in the order of its own reader.
        if self.load is not None:
            self.shapes = self.load.header.shapes
            self.names = sorted(used_names(self.shapes))

    def narrow_to(self, part: str) -> None:
        self.names = [name for name in self.names if part_of(name) == part]

    @property
    def nbytes(self) -> int:
        if self.load is None:
            return self.identity.size
        return sum(self.load.header.tensors[name].nbytes for name in self.names)

    @property
    def is_warm(self) -> bool:
        if self.load is None:  # A pickle that an earlier load has read.
            return self._service.cache.header_of(self.identity) is not None
        return self.load.is_warm(self.names)

    def require_checkpoint(self) -> Contents:
        contents = identify(self.shapes)
        refuse_add_ons(self.name, contents)
        return contents

    def feed_hash(self, job: HashJob | None) -> None:
        self.hash_job = job
        if self.load is not None:
            self.load.supply.hash_job = job

    def private_tensors(self) -> dict[str, Tensor]:
        """As stored. The host's layers may adopt them, since the cache has its own copy."""
        assert self.load is not None
        tensors = {name: self.load.header.tensors[name].empty() for name in self.names}
        self.load.fill(tensors)
        return tensors

    def warm_up(self) -> None:
        if self.load is not None:
            self.load.warm_up(self.names)
        elif not self._service.is_staged(self.identity):
            self.read_ahead()

    def read_ahead(self) -> bool:
        """Into the page cache, for a reader that maps the file. False if it would not stay there."""
        if self.identity.size > measure_memory().available:
            return False
        job = self.hash_job
        self.feed_hash(None)
        read_ahead(self.identity, self._recorder, job)
        return True


def cold(files: Sequence[ModelFile]) -> list[ModelFile]:
    """Those that the cache lacks. The others now count as recently used."""
    return [file for file in files if not file.is_warm]


def set_budget(
    service: Service, files: Sequence[ModelFile], weights: Iterable[Tensor], incoming_bytes: int = 0
) -> None:
    """Also keeps the files of one selection from pushing each other out of the cache."""
    if not cold(files):  # A smaller budget must not evict what is about to be used.
        return
    service.rebudget(weights, incoming_bytes)
    missing = cold(files)
    room = service.cache.budget_bytes - sum(file.nbytes for file in files if file not in missing)
    for file in missing:
        if file.load is not None:
            if file.nbytes <= room:
                room -= file.nbytes
            else:
                file.load.take_only_free_room()


@lru_cache(maxsize=8)  # The host's parser takes seconds over a text encoder's vocabulary.
def _gguf_shapes(file: FileIdentity) -> dict[str, tuple[int, ...]]:
    gguf = getattr(sys.modules.get("backend.utils"), "gguf", None)
    if gguf is None:
        return {}
    try:
        tensors = gguf.GGUFReader(str(file.path)).tensors
    except (ValueError, IndexError, KeyError, OSError) as error:
        raise CheckpointError(
            f"{file.path.name} is a GGUF file that is cut short, damaged or of a kind that this web UI cannot read "
            f"({error}). Let its download finish, or download it again."
        ) from error
    return {str(tensor.name): tuple(int(size) for size in reversed(tensor.shape)) for tensor in tensors}
