"""What each file's header says, remembered so that a large library is read only once."""

import os
import threading
from collections.abc import Collection
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import CheckpointError, IncompleteError
from ...common.state import StateFile
from ...convert.source import open_source
from ...formats.contents import BARE_MODEL, UNKNOWN, Contents, refuse_add_ons
from ...formats.index import RANK_FILE, is_index
from ...formats.loras import family_of_lora
from ...formats.shards import find_model
from ...formats.weight_file import PICKLE, WeightFile
from ...system.stalls import is_drive_error
from ...timing.log import explain
from ..roles import CHECKPOINT, LORA, TITLES, file_of
from .folder import Found

FORMAT_VERSION = 3
EDITION = 2  # Of what `examine` says. Raise it when that improves, as with a new family, and each header is read again.


@dataclass(frozen=True)
class Facts:
    """What the table shows of a file's header."""

    architecture: str = ""
    precision: str = ""
    used_bytes: int = 0  # What it takes in RAM as stored.
    problem: str | None = None
    is_incomplete: bool = False
    may_pass: bool = False  # The system refused to read it, perhaps because its writer holds it.


def examine(found: Found, role: str = CHECKPOINT) -> Facts:
    name = found.path.name
    try:
        if RANK_FILE.fullmatch(name):
            open_source(found.path)
            problem = f"These {len(found.shards)} files hold slices from several ranks. Merge them to use the model."
            return Facts(used_bytes=found.size, problem=problem)
        file = WeightFile.read(find_model(found.path))
        if file.format is PICKLE:
            return Facts(precision=file.format.name, used_bytes=found.size)
    except CheckpointError as error:
        return Facts(
            problem=str(error), is_incomplete=isinstance(error, IncompleteError), may_pass=is_drive_error(error)
        )
    except MemoryError as error:
        return Facts(problem=explain(error), may_pass=True)
    if role != CHECKPOINT:
        return Facts(_describe_add_on(file, role), file.precision, sum(t.nbytes for t in file.header.tensors.values()))
    try:
        refuse_add_ons(name, file.contents)
    except CheckpointError as error:  # The shards of a text encoder can still be merged.
        return Facts(used_bytes=found.size if found.shards else 0, problem=str(error))
    used = [file.header.tensors[name] for name in file.used_names]
    has_ema = len(used) < len(file.header.tensors)
    return Facts(_describe(file.contents), file.precision + " with EMA" * has_ema, sum(each.nbytes for each in used))


def _describe(contents: Contents) -> str:
    """The family, and the role unless it is a whole checkpoint."""
    lacks = f"no {' or '.join(contents.missing_parts)}" if contents.missing_parts else ""
    role = BARE_MODEL if contents.kind == BARE_MODEL else lacks
    return " ".join(filter(None, (contents.architecture, role and f"({role})")))


def _describe_add_on(file: WeightFile, role: str) -> str:
    """The family, and the kind unless it is the one that its folder is for."""
    kind = file.contents.kind
    family = family_of_lora(file.header.shapes) if kind == TITLES[LORA] else file.contents.architecture
    return " ".join(filter(None, (family, f"({kind})" * (kind not in (TITLES[role], UNKNOWN)))))


class _Remembered(NamedTuple):
    """The facts of one version of a file."""

    size: int
    modified_ns: int
    facts: Facts
    mark: str | None  # Format 1 has none.
    edition: int = EDITION


_Known = dict[str, _Remembered]  # By path.


class KnownFacts:
    """The facts of each file. Problems are not stored: they may pass, and take one small read to find again."""

    def __init__(self, state_folder: Path, role: str = CHECKPOINT) -> None:
        self.file: StateFile[_Known] = StateFile(state_folder / file_of(role, "headers"), FORMAT_VERSION, _parse, {})
        self._role = role
        self._known: _Known = {}
        self._has_news = self._is_loaded = False
        self._loading = threading.Lock()

    def load(self) -> None:
        with self._loading:
            if not self._is_loaded:
                self._known, self._is_loaded = self.file.read() | self._known, True

    def of(self, found: Found) -> Facts | None:
        row = self._known.get(str(found.path))
        if row is None or (row.size, row.modified_ns, row.mark, row.edition) != (*found.version, found.mark, EDITION):
            return None
        return row.facts

    def learn(self, found: Found) -> Facts:
        facts = examine(found, self._role)
        self._known[str(found.path)] = _Remembered(found.size, found.modified_ns, facts, found.mark)
        self._has_news |= not facts.problem
        return facts

    def largest_file(self) -> Path | None:
        """Of those that are still there."""
        by_size = sorted(self._known, key=lambda path: -self._known[path].size)
        return next((Path(path) for path in by_size if os.path.isfile(path) and not is_index(Path(path).name)), None)

    def save(self, paths: Collection[Path]) -> None:
        """Keeps only these files, so that the store is as large as the library and no larger."""
        if self._has_news:
            self._has_news, kept = False, set(map(str, paths))
            self.file.update(lambda stored: self._rows(kept))  # Under the file's lock, so the later save knows more.

    def _rows(self, kept: set[str]) -> dict[str, list[Any]]:
        return {
            path: [size, modified_ns, *astuple(facts)[:3], mark, edition]
            for path, (size, modified_ns, facts, mark, edition) in self._known.copy().items()
            if path in kept and not facts.problem
        }


def _parse(rows: Any) -> _Known:
    return {path: _parse_row(*row) for path, row in rows.items()}


def _parse_row(
    size: Any, modified_ns: Any, architecture: Any, precision: Any, nbytes: Any, mark: Any = None, edition: Any = 0
) -> _Remembered:
    facts = Facts(str(architecture), str(precision), int(nbytes))
    return _Remembered(int(size), int(modified_ns), facts, mark, int(edition))
