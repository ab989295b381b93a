"""Holds one checkpoint's tensors on a device, and switches them as a web UI would."""

import threading
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ...catalog.folder import list_checkpoints
from ...checkpoint.contents import EMA_PREFIX, identify, refuse_add_ons
from ...checkpoint.errors import CheckpointError
from ...checkpoint.identity import FileIdentity
from ...load import Load
from ...timing.recorder import Recorder
from ..service import Service


class StandaloneHost:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype | None) -> None:
        self.folder = folder
        self.device = device
        self.service = Service()
        self.active: str | None = None
        self.tensors: dict[str, Tensor] = {}
        self._dtype = dtype
        self._file: FileIdentity | None = None
        self._one_switch_at_a_time = threading.Lock()
        self.service.rebudget()

    def names(self) -> list[str]:
        return list(list_checkpoints(self.folder))

    def switch(self, name: str) -> None:
        """A file whose header is refused leaves the active one as it is."""
        with self._one_switch_at_a_time:
            if not self._is_loaded(name):  # A dropdown may report one choice twice.
                with self.service.log.recording(name) as recorder:
                    self._load(name, recorder)

    def _is_loaded(self, name: str) -> bool:
        with suppress(CheckpointError):
            return name == self.active and FileIdentity.of(self.folder / name) == self._file
        return False

    def _load(self, name: str, recorder: Recorder) -> None:
        path = list_checkpoints(self.folder).get(name)
        if path is None:
            raise CheckpointError(f"{name} is not in the models folder. Refresh the list.")
        load = Load(FileIdentity.of(path), recorder, self.service.cache)
        refuse_add_ons(name, identify(load.header.shapes))
        stored = {key: tensor for key, tensor in load.header.tensors.items() if not key.startswith(EMA_PREFIX)}
        self.active = None
        self._make_room_for({key: tensor.empty("meta", self._dtype) for key, tensor in stored.items()})
        self.service.rebudget(self.tensors.values())
        load.fill(self.tensors)
        self.active, self._file = name, load.file

    def _make_room_for(self, wanted: dict[str, Tensor]) -> None:
        """Keeps the tensors that fit, and frees the others before allocating any."""
        self.tensors = {
            key: tensor
            for key, tensor in self.tensors.items()
            if key in wanted and (tensor.shape, tensor.dtype) == (wanted[key].shape, wanted[key].dtype)
        }
        for key in wanted.keys() - self.tensors.keys():
            self.tensors[key] = torch.empty(wanted[key].shape, dtype=wanted[key].dtype, device=self.device)
