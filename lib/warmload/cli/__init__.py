"""The `warmload` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from .. import __version__
from ..common.console import printable
from ..common.errors import CheckpointError
from . import bench, convert, doctor, inspect, ui
from .options import CommandError


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console's encoding may lack a file name's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (CheckpointError, CommandError, MemoryError) as error:
        print(f"warmload: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warmload", description="Fast loading of safetensors checkpoints.")
    parser.add_argument("--version", action="version", version=f"warmload {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in (("ui", ui), ("inspect", inspect), ("bench", bench), ("convert", convert), ("doctor", doctor)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
