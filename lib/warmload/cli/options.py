"""The options and the error that the commands share."""

import argparse
import hashlib
import os
import shutil
import sys
from pathlib import Path

import torch

from ..formats.dtypes import parse_dtype
from ..hub.locate import local_path
from ..hub.names import parse_hub_name
from ..system.drives import real_path
from ..transfer.devices import default_device

MODEL_HELP = "a safetensors file, an index of shards, its folder, or hf://owner/repo[@revision]/path"


class CommandError(Exception):
    """The command cannot go on. The text says why."""


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the GPU, if there is one)")


def add_dtype_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", type=_precision, help="fp16, bf16 or fp32 (default: as stored)")


def models_folder(name: Path | None) -> Path | None:
    """For a hub model, the folder in which the hub's cache has it."""
    folder = Path(local_path(name)).parent if name is not None and parse_hub_name(name) else name
    if folder is not None and not folder.is_dir():
        raise CommandError(f"{folder} is not a folder.")
    return folder


def state_folder_for(models: Path) -> Path:
    """Outside a web UI, each models folder has its own in the user's profile."""
    usual = {"win32": "AppData/Local", "darwin": "Library/Application Support"}.get(sys.platform, ".local/state")
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_STATE_HOME"
    profile = os.environ.get(variable) or Path.home() / usual
    digest = hashlib.sha256(os.fsencode(real_path(models))).hexdigest()
    return Path(profile, "warmload", digest[:16])


def usable_device(name: str | None) -> torch.device:
    if name is None:
        if torch.version.cuda is None and shutil.which("nvidia-smi"):
            print(
                "warmload: This torch has no CUDA, so the GPU is not used. A web UI's Python has it.", file=sys.stderr
            )
        return default_device()
    try:
        return torch.zeros(1, device=name.strip().lower()).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for some missing backend.
        raise CommandError(f"The device {name} cannot be used: {str(error).splitlines()[0]}") from error


def _precision(text: str) -> torch.dtype:
    try:
        return parse_dtype(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
