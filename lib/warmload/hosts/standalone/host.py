"""Holds one checkpoint's tensors on a device, and switches them as a web UI would."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ...common.errors import CheckpointError
from ...formats.contents import refuse_add_ons
from ...formats.shards import find_model
from ...loader.retry import retrying_with_room
from ...manager.catalog.catalog import Model
from ...manager.host import Host
from ...manager.manager import Manager
from ...manager.running import Fate
from ...manager.service import Service
from ...manager.settings import apply
from ...system.identity import FileIdentity
from ...timing.recorder import Recorder
from ...timing.report import BUILD
from .settings import SavedSettings


class StandaloneHost(Host):
    """The host of `warmload ui`: a set of tensors on a device, with no model around them."""

    loads_shards = True

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype | None,
        state_folder: Path,
        options: Mapping[str, str],
    ) -> None:
        """`options` are the settings that the command was given."""
        self.folder = folder.absolute()
        self.device = device
        self.service = Service()
        self.active: str | None = None
        self.tensors: dict[str, Tensor] = {}
        self._dtype = dtype
        self._file: FileIdentity | None = None
        self._settings = SavedSettings(state_folder, options)
        self._one_switch_at_a_time = threading.Lock()
        self.manager = Manager(self.service, self, state_folder)
        self._problems = apply(self._settings.values, self.service, self.folders())

    def title(self) -> str:
        return f"warmload ui, on {self.device}"

    def folders(self) -> Sequence[Path]:
        return [self.folder]

    def compute_device(self) -> torch.device:
        return self.device

    def accepts(self, file_name: str) -> bool:
        return file_name.lower().endswith((".safetensors", ".gguf"))

    def active_path(self) -> Path | None:
        return self.folder / self.active if self.active else None

    def choices(self) -> list[str]:
        models = self.manager.catalog.models
        names = [name for name, model in models.items() if not model.is_incomplete or name == self.active]
        return names if self.active is None or self.active in models else [*names, self.active]

    def chosen(self) -> str | None:
        switcher = self.manager.switcher
        return switcher.waiting or switcher.current or self.active or ""

    def select(self, name: str) -> None:
        self.switch(name)

    def settings(self) -> dict[str, str]:
        return self._settings.values

    def change_settings(self, values: Mapping[str, str]) -> None:
        self._settings.change(values)
        self._problems = apply(self._settings.values, self.service, self.folders())
        self.service.store.refresh_budget()

    def notices(self) -> Iterable[str]:
        return filter(None, (*self._problems, self._settings.file.problem))

    def follow(self, models: Mapping[str, Model]) -> bool:
        """The running model takes its file's new name."""
        if not self._one_switch_at_a_time.acquire(blocking=False):
            return False
        try:
            if (running := self.manager.running()) and running.fate is Fate.RENAMED and running.model:
                with suppress(CheckpointError):
                    if self._file and (file := find_model(running.model.path)).is_same_content(self._file):
                        self.service.note_loaded(file)
                        self.active, self._file = running.model.name, file
        finally:
            self._one_switch_at_a_time.release()
        return True

    def switch(self, name: str) -> None:
        """A file whose header is refused leaves the active one as it is."""
        name = self.manager.catalog.usual_name(name)
        with self._one_switch_at_a_time:
            if not self._is_loaded(name):  # A dropdown may report one choice twice.
                model = self.manager.catalog.find(name)
                with self.service.loading(name, [self.folder / name]) as recorder:
                    retrying_with_room(lambda: self._load(name, model, recorder), self.service.store)

    def _is_loaded(self, name: str) -> bool:
        if name == self.active:
            with suppress(CheckpointError):
                return find_model(self.folder / name) == self._file
        return name == self.active

    def _load(self, name: str, model: Model | None, recorder: Recorder) -> None:
        if model is None:
            raise CheckpointError(f"{name} is not in the models folder.")
        if model.is_incomplete:
            raise CheckpointError(model.problem)
        load = self.service.open(find_model(model.path), recorder)
        refuse_add_ons(name, load.file.contents)
        self.active = None
        stored = load.header.tensors
        wanted = {key: stored[key].empty("meta", self._dtype) for key in load.file.used_names}
        are_new = self._make_room_for(wanted, recorder)
        load.fill(self.tensors, are_new=are_new)
        self.service.usual_dtypes = {key: tensor.dtype for key, tensor in self.tensors.items()}
        self.active, self._file = name, load.file.identity

    def _make_room_for(self, wanted: dict[str, Tensor], recorder: Recorder) -> bool:
        """Keeps the tensors that fit, and frees the others before allocating any. True if most are new."""
        had_model = bool(self.tensors)
        self.tensors = {
            key: tensor
            for key, tensor in self.tensors.items()
            if key in wanted and (tensor.shape, tensor.dtype) == (wanted[key].shape, wanted[key].dtype)
        }
        missing = wanted.keys() - self.tensors.keys()
        for key in missing:
            self.tensors[key] = torch.empty(wanted[key].shape, dtype=wanted[key].dtype, device=self.device)
        if missing:
            recorder.mark("Allocate the model's tensors", kind=BUILD)
        if missing and had_model:
            recorder.note_rebuild("its tensors differ from the previous one's")
        return 2 * len(missing) > len(wanted)
