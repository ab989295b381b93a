"""Taking over a staged copy of format 1, which knows its original by size, date and one number."""

import os
import sys
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...common.errors import explaining_os_errors
from ...formats.weight_file import format_for
from ...system.identity import FileIdentity
from ...system.stalls import unless_stalled
from ..samples import agrees_with, read_bytes
from .copy import Copy, Original, encode_copy_header, read_copy


def migrated(copy: Copy, source: FileIdentity) -> Copy | None:
    """The copy, in today's format if it can be rewritten. None unless it is of format 1 and stands for `source`."""
    if isinstance(copy.source.stamp, str):
        return None
    with explaining_os_errors(source.path):
        if not unless_stalled(source.path, lambda: _stands_for(copy, source)):
            return None
    source.require_unchanged()
    with suppress(OSError):  # In a folder that we may only read, it is checked at each use.
        _rewrite_header(copy, source)
    return read_copy(copy.file.path)


def _stands_for(copy: Copy, source: FileIdentity) -> bool:
    if copy.source != Original(source.path, source.size, source.modified_ns, _generation(source)):
        return False
    # There the number is the file id, which an overwrite in place keeps.
    if sys.platform == "win32" and any(file.marks.changed_ns > copy.file.marks.born_ns for file in source.files):
        return False
    if not format_for(source.path.name).is_streamed:  # Only a web UI knows where a pickle has its values.
        return True
    return agrees_with(source, copy.source_header, copy.tensors, partial(read_bytes, copy.file.path))


def _generation(source: FileIdentity) -> int:
    def numbers(path: Path) -> tuple[int, int, int]:
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino if sys.platform == "win32" else status.st_ctime_ns

    files = [numbers(file.path) for file in (source, *source.shards)]
    return zlib.crc32(str(files).encode()) if source.shards else files[0][2]


def _rewrite_header(copy: Copy, source: FileIdentity) -> None:
    """Its padding nearly always has the room. The seal gives away a write that was cut short."""
    start = min(tensor.start for tensor in copy.tensors.values())
    layout = {name: t._replace(start=t.start - start, end=t.end - start) for name, t in copy.tensors.items()}
    header = encode_copy_header(source, copy.source_header, layout, copy.sums, copy.sha256 or "")
    if len(header) == start:
        with copy.file.path.open("r+b") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) == copy.file.version:  # Another process may have replaced it.
                file.write(header)
