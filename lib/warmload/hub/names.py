"""Parsing names of the form hf://owner/repo[@revision]/path."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from ..common.console import printable
from ..common.errors import CheckpointError
from ..system.identity import PathLike

_SCHEME = re.compile(r"hf:[/\\]+")  # A Path object has made one slash of the two, and on Windows a backslash.
_PART = r"\w(?:[\w.-]*\w)?"
_NAME = re.compile(rf"({_PART}/{_PART})(?:@(refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(.*))?", re.ASCII)


@dataclass(frozen=True)
class HubName:
    """The parts of an hf:// name."""

    repo: str
    revision: str
    path: str  # A file, an index or a folder. The repository's root is "".

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return f"hf://{self.repo}{revision}/{self.path}".rstrip("/")


def parse_hub_name(path: PathLike) -> HubName | None:
    """None for an ordinary path."""
    text = os.fsdecode(path)
    if (scheme := _SCHEME.match(text)) is None:
        return None
    if match := _NAME.fullmatch(text[scheme.end() :].replace("\\", "/").rstrip("/")):
        name = HubName(match[1], unquote(match[2] or "main"), match[3] or "")
        if is_plain(name.revision) and (not name.path or is_plain(name.path)) and not re.search(r"--|\.\.", name.repo):
            return name
    raise CheckpointError("That is not a hub model's name. Write it as hf://owner/repo[@revision]/path.")


def is_plain(relative: str) -> bool:
    """Whether it stays below whichever folder it is joined to."""
    return printable(relative) == relative and all(
        part.strip(". ") and not set(part) & {":", "\\"} for part in relative.split("/")
    )
