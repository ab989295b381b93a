"""A new file that appears under its name only when it is whole, and replaces nothing."""

import errno
import io
import os
import platform
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ..common.errors import CheckpointError
from ..common.units import format_bytes
from ..formats.foreign import is_safetensors

UNFINISHED = re.compile(r"warmload-(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-[0-9a-f]{8}\.unfinished")
_MACHINE = f"{zlib.crc32(platform.node().encode()):08x}"  # A process id means nothing to another machine or container.
_ABANDONED_SECONDS = 24 * 3600
_HAS_NO_FSYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def require_room_for(output: Path, nbytes: int) -> None:
    if os.path.lexists(output):
        raise _is_taken(output)
    if not is_safetensors(output.name):
        raise CheckpointError(f"The name {output.name} must end in .safetensors, or no web UI would read it rightly.")
    if not os.path.isdir(output.parent):
        raise CheckpointError(f"The folder for {output.name} does not exist. Create it, or choose another.")
    with _explaining(output):
        remove_leftovers(output.parent.iterdir())
        usage = shutil.disk_usage(output.parent)
    if usage.total and usage.free < nbytes:  # Some mounts of object storage report no size at all.
        raise CheckpointError(
            f"{output.name} needs {format_bytes(nbytes)}, and its drive has {format_bytes(usage.free)} free. Make room."
        )


@contextmanager
def new_file(output: Path) -> Iterator[io.FileIO]:
    unfinished = output.with_name(f"warmload-{_MACHINE}-{os.getpid()}-{secrets.token_hex(4)}.unfinished")
    try:
        with _explaining(output):
            with io.FileIO(unfinished, "x") as file:
                yield file
                _flush(file)
            _rename_without_replacing(unfinished, output)
    finally:
        with suppress(OSError):
            unfinished.unlink()


def _flush(file: io.FileIO) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _HAS_NO_FSYNC:
            raise


def _rename_without_replacing(unfinished: Path, output: Path) -> None:
    try:
        os.link(unfinished, output)
    except OSError:  # The name is taken, or the file system has no links.
        if os.path.lexists(output):
            raise _is_taken(output) from None
        os.rename(unfinished, output)


def remove_leftovers(paths: Iterable[Path]) -> None:
    """Those that a killed run has left."""
    for path in paths:
        if match := UNFINISHED.fullmatch(path.name):
            with suppress(OSError):
                is_dead = match["machine"] == _MACHINE and not psutil.pid_exists(int(match["process"]))
                if is_dead or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


def _is_taken(output: Path) -> CheckpointError:
    return CheckpointError(f"{output.name} already exists, and no file is ever overwritten. Choose another name.")


@contextmanager
def _explaining(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{output.name} could not be written: {error.strerror or error}. Check its drive's space and permissions."
        ) from error
