"""A first look at the formats that only a web UI can unpack, so that the cause of a refusal is known."""

import zipfile
from pathlib import Path

from ..common.errors import CheckpointError, IncompleteError, cut_short, explaining_os_errors
from ..system.identity import FileIdentity
from ..system.stalls import unless_stalled
from .foreign import SNIFF_BYTES, ZIP_START, describe_foreign, format_of, is_gguf
from .gguf import read_gguf_header
from .integrity import checked_header, require_no_known_damage


def require_plausible(path: Path) -> None:
    file = FileIdentity.of(path)
    if is_gguf(path.name):
        checked_header(file, read_gguf_header)
        return
    require_no_known_damage(file)

    def look() -> tuple[bytes, bool]:
        with path.open("rb") as stream:
            start = stream.read(SNIFF_BYTES)
            return start, start.startswith(ZIP_START) and not zipfile.is_zipfile(stream)  # Its directory comes last.

    with explaining_os_errors(path):
        start, lacks_its_end = unless_stalled(path, look)
    if lacks_its_end:
        raise cut_short(path, "its end is missing")
    if format_of(start) not in (None, ".ckpt"):  # The oldest .ckpt files have no signature.
        raise (CheckpointError if any(start) else IncompleteError)(f"{path.name} {describe_foreign(start, '.ckpt')}")
