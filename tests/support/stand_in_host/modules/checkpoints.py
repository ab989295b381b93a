import os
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
        self.name = self.title = self.short_title = os.path.basename(filename)
        self.model_name = self.name_for_extra = self.name
        self.is_safetensors = self.name.endswith(".safetensors")
        self.ids = [self.name]
        with suppress(FileNotFoundError):  # The hosts take their old, short hash here.
            Path(filename).open("rb").close()

    def register(self):
        checkpoint_aliases[self.name] = checkpoints_list[self.name] = self

    def calculate_shorthash(self):
        self.sha256 = hashes.sha256(self.filename, f"checkpoint/{self.name}")
        if self.sha256:
            self.shorthash = self.sha256[:10]
            self.title = self.short_title = f"{self.name} [{self.shorthash}]"
            checkpoint_aliases[self.title] = self
        return self.sha256 and self.shorthash


class SkipWritingToConfig:
    skip = False

    def __enter__(self):
        SkipWritingToConfig.skip = True

    def __exit__(self, *exception):
        SkipWritingToConfig.skip = False


def select_checkpoint():
    return checkpoint_aliases[shared.opts.sd_model_checkpoint]
