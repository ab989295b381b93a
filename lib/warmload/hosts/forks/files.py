"""The files of one selection: a checkpoint, and the VAE and text encoders chosen beside it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ...common.units import KIB, MIB
from ...formats.contents import Contents, part_of, refuse_add_ons
from ...formats.weight_file import PICKLE, format_for
from ...manager.service import Service
from ...timing.recorder import Recorder
from ...transfer.spans import plan_spans
from ...transfer.transfer import Destinations
from ..webui.pickles import read_pickle
from .sharded import identity_of

HostReader = Callable[[str], Any]

_MAX_SEEKS = 16  # For values that a host asks for. After that, reading the file in order is quicker.
_TINY_BYTES = 1 * KIB


class ModelFile:
    """One file of a selection. Creating one checks it."""

    def __init__(self, filename: str, recorder: Recorder, service: Service, reader: HostReader | None = None) -> None:
        """Without the host's `reader`, a pickle is only looked at from outside."""
        self.filename = filename
        self.identity = identity_of(filename)
        self.name = os.path.basename(filename)
        unpacker = None
        if format_for(self.identity.path) is PICKLE and reader is not None:
            unpacker = partial(read_pickle, self.identity.path, partial(reader, filename))
        self.load = service.open(self.identity, recorder, unpacker)
        # Those that a host may use, in the order of its own reader.
        self.names = self.load.file.used_names if self.load.header.gguf else sorted(self.load.file.used_names)
        self._recorder = recorder
        self._store = service.store
        self._bytes_read = 0
        self._seeks = 0
        self._tiny_values: dict[str, Tensor] = {}

    def narrow_to(self, part: str) -> None:
        self.names = [name for name in self.names if part_of(name) == part]

    @property
    def nbytes(self) -> int:
        return sum(self.load.header.tensors[name].nbytes for name in self.names)

    @property
    def can_be_streamed(self) -> bool:
        """Nunchaku hands SVDQuant's tensors to compiled code, where a placeholder would not be noticed."""
        return self.load.can_fill and not any(name.endswith(".qweight") for name in self.names)

    def require_checkpoint(self) -> Contents:
        refuse_add_ons(self.name, self.load.file.contents)
        return self.load.file.contents

    def private_tensors(self) -> dict[str, Tensor]:
        """As stored. The host's layers may adopt them, since the cache has its own copy."""
        tensors = {name: self.load.header.tensors[name].empty() for name in self.names}
        self.load.fill(tensors, are_new=True)
        return tensors

    def make_room(self) -> None:
        """For the host's own reader."""
        self._store.refresh_budget(self.identity.size)

    def prepare_passes(self) -> None:
        with self._counting_once():
            self.load.prepare_passes(self.names)

    def fill(self, destinations: Destinations, *, are_new: bool = False) -> None:
        """The cache keeps the file as it is stored, so that one entry serves every way of switching."""
        with self._counting_once():
            self.load.fill(destinations, keep=self.names, are_new=are_new)

    def peek(self, name: str) -> Tensor:
        """A private copy of one tensor. A host that wants one layer's scale wants all, so they are read together."""
        if name not in self._tiny_values:
            stored, names = self.load.header.tensors, self._siblings_of(name)
            earlier = self._seeks
            self._seeks += len(plan_spans((stored[each] for each in names), bridge_bytes=MIB)) if names[1:] else 1
            if earlier <= _MAX_SEEKS < self._seeks:
                with self._counting_once():
                    self.load.gather(self.names)
            values = self.load.peek(names)
            if not names[1:]:
                return values[name]
            self._tiny_values |= values
        return self._tiny_values[name].clone()

    @contextmanager
    def _counting_once(self) -> Iterator[None]:
        """What was read ahead into the page cache is read again from there."""
        of_others = self._recorder.bytes_read - self._bytes_read
        yield
        self._bytes_read = min(self._recorder.bytes_read - of_others, self.identity.size)
        self._recorder.bytes_read = of_others + self._bytes_read

    def _siblings_of(self, name: str) -> list[str]:
        stored, ending = self.load.header.tensors, "." + name.rpartition(".")[2]
        if stored[name].nbytes > _TINY_BYTES or ending in (".weight", ".bias") or not name.endswith(ending):
            return [name]
        return [each for each in self.names if each.endswith(ending) and stored[each].nbytes <= _TINY_BYTES]
