"""Paths and sizes, as people type or paste them."""

import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

_AROUND_A_PATH = (
    " \t\r\n\"'\u201c\u201d\u2018\u2019\u202a\u202c\ufeff"  # Windows' Properties box adds a direction mark.
)
_SIZE = re.compile(r"\+?(\d+\.?\d*(?:e[+-]?\d\d?)?|\.\d+)\s*(?:([kmgt])(i?)b?)?", re.ASCII)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}(?!\d)")


def parse_path(typed: str | os.PathLike[str]) -> Path:
    """Without quotes, and with `~`, variables and a file:// address resolved. It asks no drive."""
    text = os.fsdecode(typed).strip(_AROUND_A_PATH)
    if text.lower().startswith("file://"):
        address = urlsplit(text)
        server = "" if address.netloc in ("", "localhost") else f"//{address.netloc}"
        return Path(url2pathname(server + address.path))
    return Path(os.path.expanduser(os.path.expandvars(text) if text.startswith(("$", "%")) else text))


def existing_or_parsed(typed: str | os.PathLike[str]) -> Path:
    """A file may really have a name that looks as if it were pasted."""
    literal, parsed = Path(os.fsdecode(typed)), parse_path(typed)
    return literal if parsed == literal or os.path.lexists(literal) else parsed


def parse_gigabytes(text: str, subject: str) -> int | None:
    """Bytes from a size such as "12", "1,5 GB" or "500 MiB". None if it is none. `subject` begins an error's text."""
    text = unicodedata.normalize("NFKC", text).strip().lower()
    if _THOUSANDS.match(text):
        raise ValueError(f"{subject} has a comma that may mean thousands or decimals. Leave it out, or use a point.")
    if (size := _SIZE.fullmatch(text.replace(",", "."))) is None or len(text) > 40:
        return None
    unit: int = (1024 if size[3] else 1000) ** (1 + "kmgt".index(size[2] or "g"))
    return round(float(size[1]) * unit)
