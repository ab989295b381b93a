"""One module for each command, and what they share."""

import argparse
import shutil
import sys

import torch

from ..checkpoint.dtypes import parse_dtype
from ..loading.devices import default_device


class CommandError(Exception):
    """The command cannot go on. The text says why."""


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the GPU, if there is one)")
    parser.add_argument("--dtype", type=_precision, help="fp16, bf16 or fp32 (default: as stored)")


def usable_device(name: str | None) -> torch.device:
    if name is None:
        if torch.version.cuda is None and shutil.which("nvidia-smi"):
            print(
                "warmload: This torch has no CUDA, so the GPU is not used. A web UI's Python has it.", file=sys.stderr
            )
        return default_device()
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for some missing backend.
        raise CommandError(f"The device {name} cannot be used: {str(error).splitlines()[0]}") from error


def _precision(text: str) -> torch.dtype:
    try:
        return parse_dtype(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
