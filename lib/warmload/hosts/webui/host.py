"""A web UI, as the manager sees it."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from modules import devices, paths, sd_models, shared, shared_items

from ...common.state import STATE_FOLDER
from ...formats.header import Header
from ...loader.hashing import HashJob
from ...manager.catalog.catalog import Model
from ...manager.errors import RefusedError
from ...manager.host import Host
from ...manager.manager import Manager
from ...manager.roles import AddOn
from ...manager.running import Fate
from ...manager.service import Service
from ...system.identity import FileIdentity
from . import settings
from .add_ons import folders, lora_hashes, requests
from .foresight import Foresight
from .hashes import Hashes, carry_over, disconnect_this_thread
from .listing import Listing, entry_at, path_of

_NOT_CHECKPOINTS = (".vae.ckpt", ".vae.safetensors")
_OUTDATED = (Fate.REPLACED, Fate.RENAMED)  # If a file has the running model's name.


class WebUiHost(Host):
    """A web UI's folders, dropdown and jobs, for the manager."""

    select_entry: Callable[[str, bool], None]  # Its loader's `Choices.select`.

    def __init__(self, name: str, extensions: tuple[str, ...], service: Service, hashes: Hashes) -> None:
        self.limitations: list[str] = []
        self.settings_problems: list[str] = []
        self.sorts_choices = False  # For a host whose own list is in no order.
        self.pairs_vaes_by_name = True
        self._name = name
        self._extensions = extensions
        self._hashes = hashes
        self._listing = Listing(lambda: (self.active_path(), self.selected_path()))
        self.manager = Manager(service, self, Path(paths.data_path, STATE_FOLDER).absolute())
        self.foresight = Foresight(self.manager)

    def title(self) -> str:
        with suppress(Exception):  # The host asks git.
            return f"{self._name} {importlib.import_module('modules.launch_utils').git_tag()}"
        return self._name

    def folders(self) -> Sequence[Path]:
        flags = vars(shared.cmd_opts)
        single_file = [flags["ckpt"]] if os.path.isfile(flags.get("ckpt") or "") else []
        places = [flags.get("ckpt_dir"), *(flags.get("ckpt_dirs") or ()), sd_models.model_path, *single_file]
        return [Path(place).absolute() for place in places if place]

    def compute_device(self) -> torch.device:
        return torch.empty(0, device=devices.device).device  # "cuda" gains its index.

    def folders_of(self, role: str) -> Sequence[Path]:
        return folders.folders_of(role)

    def accepts(self, file_name: str) -> bool:
        return file_name.lower().endswith(self._extensions) and not file_name.endswith(_NOT_CHECKPOINTS)

    def active_path(self) -> Path | None:
        info = getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)
        return path_of(info) if info else None

    def selected_path(self) -> Path | None:
        info = settings.selection()
        return path_of(info) if info else None

    def choices(self) -> list[str]:
        names = shared_items.list_checkpoint_tiles(shared.opts.data.get("sd_checkpoint_dropdown_use_short", False))
        return sorted(names) if self.sorts_choices else list(names)

    def choice_for(self, model: Model) -> str | None:
        return self._choice_of(entry_at(model.path))

    def chosen(self) -> str | None:
        return None if shared.state.job or self.is_working() else self._choice_of(settings.selection())

    def select(self, name: str) -> None:
        if (choice := self.choice_for(self.manager.usable(name))) is None:
            raise RefusedError(f"The web UI no longer lists {name}.")
        running = self.manager.running()
        self.select_entry(choice, running is not None and running.name == name and running.fate in _OUTDATED)

    def settings(self) -> dict[str, str]:
        return settings.values()

    def change_settings(self, values: Mapping[str, str]) -> None:
        settings.change(values)

    def why_frozen(self, key: str) -> str | None:
        return settings.why_frozen(key)

    def note_rename(self, earlier: FileIdentity, file: FileIdentity) -> None:
        carry_over(earlier, file)

    def _choice_of(self, info: Any) -> str | None:
        choices = set(self.choices())
        names = (getattr(info, spelling, None) for spelling in ("title", "name", "short_title"))
        return next((name for name in names if name in choices), None)

    def namesake_vae(self, checkpoint: Path) -> str | None:
        if not self.pairs_vaes_by_name:
            return None
        with suppress(ImportError, AttributeError):  # A fork may have dropped the rule.
            if vae := importlib.import_module("modules.sd_vae").find_vae_near_checkpoint(str(checkpoint)):
                return Path(vae).name
        return super().namesake_vae(checkpoint)  # Its list lacks one that came after the start.

    def follow(self, models: Mapping[str, Model]) -> bool:
        return self._listing.follow(models)

    def is_working(self) -> bool:
        return self.foresight.is_working

    def may_be_reading(self) -> bool:
        return self.foresight.may_be_reading

    @contextmanager
    def hashing(self, file: FileIdentity) -> Iterator[HashJob | None]:
        info = entry_at(file.path)
        job = self._hashes.begin(info, file) if info else None
        disconnect_this_thread()
        try:
            yield job
        except BaseException:
            if info and job:
                self._hashes.abandon(info.filename)
            raise
        if job:
            job.finish()

    def has_built(self, add_on: AddOn) -> bool:
        return requests.is_built_already(add_on)

    def where_hash_begins(self, add_on: AddOn, header: Header) -> int | None:
        return lora_hashes.where_hash_begins(add_on, header)

    def notices(self) -> Iterable[str]:
        off = None if settings.is_enabled() else "Warmload is switched off in Settings, so the web UI loads by itself."
        return filter(None, (off, *self.settings_problems, *self.limitations))
