"""The files of one selection: a checkpoint, and the VAE and text encoders chosen beside it."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ...common.errors import CheckpointError
from ...formats.contents import Contents, identify, part_of, refuse_add_ons
from ...formats.weight_file import GGUF, PICKLE, format_for
from ...loader.hashing import HashJob
from ...manager.service import Service
from ...store.eviction import Claim
from ...system.identity import FileIdentity
from ...timing.recorder import Recorder
from ..webui.pickles import read_pickle
from .sharded import identity_of

HostReader = Callable[[str], Any]


class ModelFile:
    """One file of a selection. Creating one checks it. It has no `load` if it is GGUF, or a pickle without a reader."""

    def __init__(self, filename: str, recorder: Recorder, service: Service, reader: HostReader | None) -> None:
        self.identity = identity_of(filename)
        self.name = os.path.basename(filename)
        file_format, unpacker = format_for(self.identity.path), None
        if file_format is PICKLE and reader is not None:
            unpacker = partial(read_pickle, self.identity.path, partial(reader, filename))
        self._load = load = service.open(self.identity, recorder, unpacker)
        self.load = load if load.can_fill else None
        self.shapes = _gguf_shapes(self.identity) if file_format is GGUF else load.header.shapes
        # Those that a host may use, in the order of its own reader.
        self.names = sorted(load.file.used_names) if load.can_fill else []

    def narrow_to(self, part: str) -> None:
        self.names = [name for name in self.names if part_of(name) == part]

    @property
    def nbytes(self) -> int:
        if self.load is None:
            return self.identity.size
        return sum(self.load.header.tensors[name].nbytes for name in self.names)

    @property
    def is_warm(self) -> bool:
        return self._load.is_warm(self.names)

    def require_checkpoint(self) -> Contents:
        contents = self.load.file.contents if self.load else identify(self.shapes)
        refuse_add_ons(self.name, contents)
        return contents

    def feed_hash(self, job: HashJob | None) -> None:
        self._load.hash_job = job

    def private_tensors(self) -> dict[str, Tensor]:
        """As stored. The host's layers may adopt them, since the cache has its own copy."""
        assert self.load is not None
        tensors = {name: self.load.header.tensors[name].empty() for name in self.names}
        self.load.fill(tensors)
        return tensors

    def prefetch(self) -> None:
        self._load.prefetch(self.names)

    def read_into_page_cache(self) -> bool:
        """For a reader that maps the file. False if it would not stay there."""
        return self._load.read_into_page_cache()


def cold(files: Sequence[ModelFile]) -> list[ModelFile]:
    """Those that the cache lacks. The others now count as recently used."""
    return [file for file in files if not file.is_warm]


def set_budget(
    service: Service, files: Sequence[ModelFile], weights: Iterable[Tensor], incoming_bytes: int = 0
) -> None:
    """Also keeps the files of one selection from pushing each other out of the cache."""
    if not cold(files):  # A smaller budget must not evict what is about to be used.
        return
    service.store.rebudget(weights, incoming_bytes)
    missing = cold(files)
    room = service.store.budget_bytes - sum(file.nbytes for file in files if file not in missing)
    for file in missing:
        if file.load is not None:
            if file.nbytes <= room:
                room -= file.nbytes
            else:
                file.load.claim = Claim.FREE_ROOM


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
