"""What the manager needs to know about the program that it lives in."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from ..convert.companions import vae_beside
from ..formats.header import Header
from ..loader.hashing import HashJob
from ..system.identity import FileIdentity
from ..timing.job_verdicts import Advice
from .catalog.catalog import Model
from .roles import CHECKPOINT, TITLES, AddOn


class Host(ABC):
    """A program that has a list of checkpoints and runs one of them."""

    advice = Advice()
    dropdown_id: int | None = None  # Gradio's, once the page is made.
    loads_on_selection = True  # Otherwise at Generate.
    keeps_loras_across_switches = True
    loads_shards = False  # A web UI knows a checkpoint by one file's name and hash.

    @abstractmethod
    def title(self) -> str:
        """Its name and version, for a report."""

    @abstractmethod
    def folders(self) -> Sequence[Path]: ...

    @abstractmethod
    def compute_device(self) -> torch.device:
        """Where its models run."""

    def folders_of(self, role: str) -> Sequence[Path]:
        """Where it looks for add-ons."""
        return ()

    def all_folders(self) -> list[Path]:
        return [*self.folders(), *(folder for role in TITLES if role != CHECKPOINT for folder in self.folders_of(role))]

    @abstractmethod
    def accepts(self, file_name: str) -> bool:
        """Whether it lists such a file as a checkpoint."""

    @abstractmethod
    def active_path(self) -> Path | None: ...

    @abstractmethod
    def choices(self) -> list[str]:
        """The entries of its dropdown."""

    @abstractmethod
    def chosen(self) -> str | None:
        """The entry that its dropdown should show, or "" for none. None while a job may have borrowed another."""

    @abstractmethod
    def select(self, name: str) -> None:
        """As its dropdown would, and also if that shows the name already. It returns when the host has done so."""

    @abstractmethod
    def settings(self) -> dict[str, str]:
        """Those of `settings.DEFAULTS`."""

    @abstractmethod
    def change_settings(self, values: Mapping[str, str]) -> None:
        """Applies and saves them, or raises RefusedError and leaves the old ones."""

    def why_frozen(self, key: str) -> str | None:
        """Why its own Settings page could not change that one, if so."""
        return None

    def note_rename(self, earlier: FileIdentity, file: FileIdentity) -> None:  # noqa: B027
        """The same content has another path."""

    def selected_path(self) -> Path | None:
        """It differs from the active one where nothing is loaded until Generate."""
        return self.active_path()

    def choice_for(self, model: Model) -> str | None:
        """The model's entry in the dropdown."""
        return model.name

    def namesake_vae(self, checkpoint: Path) -> str | None:
        """The VAE that it pairs with a checkpoint by their names."""
        return vae_beside(checkpoint)

    def follow(self, models: Mapping[str, Model]) -> bool:
        """Brings its own list up to date. False if it has to be asked again later."""
        return True

    def is_working(self) -> bool:
        return False

    def may_be_reading(self) -> bool:
        """Whether it may need the disk for files of its own."""
        return False

    def hashing(self, file: FileIdentity) -> AbstractContextManager[HashJob | None]:
        """Around a read in the background, which feeds the job."""
        return nullcontext()

    def has_built(self, add_on: AddOn) -> bool:
        """Whether it is known to keep a model made from that file, and so will not want its values."""
        return False

    def where_hash_begins(self, add_on: AddOn, header: Header) -> int | None:
        """The offset from which it will hash the file at its next use. None if it will not."""
        return None

    def notices(self) -> Iterable[str]:
        return ()
