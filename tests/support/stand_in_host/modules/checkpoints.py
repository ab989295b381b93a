import os
import sys
from contextlib import suppress
from pathlib import Path

from modules import hashes, shared

checkpoint_aliases, checkpoints_list = {}, {}


def get_closet_checkpoint_match(search_string):
    similar = (info for info in checkpoints_list.values() if search_string and search_string in info.title)
    return checkpoint_aliases.get(search_string) or next(similar, None)


class CheckpointInfo:
    sha256 = shorthash = None

    def __init__(self, filename):
        self.filename = str(filename)
        folder = sys.modules["modules.sd_models"].model_path
        name = os.path.relpath(filename, folder) if Path(filename).is_relative_to(folder) else Path(filename).name
        self.name = self.title = self.short_title = self.model_name = self.name_for_extra = name
        self.is_safetensors = self.name.endswith(".safetensors")
        self.ids = [self.name, Path(filename).stem]
        with suppress(FileNotFoundError):  # The hosts take their old, short hash here.
            Path(filename).open("rb").close()

    def register(self):
        checkpoints_list[self.name] = self
        checkpoint_aliases.update(dict.fromkeys(self.ids, self))

    def calculate_shorthash(self):
        self.sha256 = hashes.sha256(self.filename, f"checkpoint/{self.name}")
        if self.sha256 and self.shorthash != self.sha256[:10]:
            self.shorthash = self.sha256[:10]
            self.title = self.short_title = f"{self.name} [{self.shorthash}]"
            self.ids += [self.title, self.shorthash]
            checkpoint_aliases.update(dict.fromkeys(self.ids, self))
        return self.sha256 and self.shorthash


class SkipWritingToConfig:
    skip = False

    def __enter__(self):
        SkipWritingToConfig.skip = True

    def __exit__(self, *exception):
        SkipWritingToConfig.skip = False


def select_checkpoint():
    return checkpoint_aliases.get(shared.opts.sd_model_checkpoint) or next(iter(checkpoints_list.values()))
