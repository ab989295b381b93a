"""The settings of `warmload ui`, which has no Settings page to keep them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common.state import StateFile
from ...manager.settings import DEFAULTS

FORMAT_VERSION = 1


class SavedSettings:
    """What was chosen in the page. An option of the command goes before it, until the page changes that setting."""

    def __init__(self, state_folder: Path, options: Mapping[str, str]) -> None:
        self.file: StateFile[dict[str, str]] = StateFile(state_folder / "settings.json", FORMAT_VERSION, _parse, {})
        self.values = DEFAULTS | self.file.read() | dict(options)

    def change(self, values: Mapping[str, str]) -> None:
        self.values = self.values | dict(values)
        self.file.update(lambda stored: stored | dict(values))


def _parse(stored: Any) -> dict[str, str]:
    return {key: str(value) for key, value in stored.items()}
