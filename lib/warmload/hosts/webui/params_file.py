"""The host's params.txt, which most hosts write before they sample. A hash that is not ready goes in later."""

import io
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from ...system.identity import FileIdentity

# The only use of the file that `ParamsFile.open` can stand in for, as `ast.unparse` spells it.
KNOWN_WRITE = "with open(os.path.join(paths.data_path, 'params.txt'), 'w', encoding='utf8') as file:"


class _Template(NamedTuple):
    """An infotext with a placeholder for the hash of each of some files."""

    path: Path
    text: str
    files: dict[str, FileIdentity]  # By placeholder.


class ParamsFile:
    """Takes the host's write of the file, and repeats it as the hashes arrive, unless the file has another text."""

    def __init__(self, short_hash: Callable[[FileIdentity], str | None], is_nested: Callable[[], bool]) -> None:
        self._short_hash = short_hash
        self._is_nested = is_nested
        self._lock = threading.RLock()
        self._drafts: dict[str, _Template] = {}  # By what the file held after each write.
        self._this_thread = threading.local()

    @property
    def is_being_drafted(self) -> bool:
        return hasattr(self._this_thread, "files")

    def placeholder(self, file: FileIdentity) -> str:
        placeholder = uuid4().hex
        self._this_thread.files[placeholder] = file
        return placeholder

    def open(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the built-in, in the host's processing module."""
        if isinstance(file, str) and Path(file).name == "params.txt" and args == ("w",):
            return self._drafting(Path(file))
        return open(file, *args, **kwargs)

    def complete(self) -> None:
        with self._lock, suppress(OSError, UnicodeError):
            for path in {draft.path for draft in self._drafts.values()}:
                held = path.read_text("utf-8")
                if (draft := self._drafts.get(held)) is not None and self._render(draft) != held:
                    self._write(draft)

    @contextmanager
    def _drafting(self, path: Path) -> Iterator[io.StringIO]:
        text, files = io.StringIO(), dict[str, FileIdentity]()
        self._this_thread.files = files
        try:
            yield text
        finally:
            del self._this_thread.files
        with self._lock:
            if not self._is_nested():  # ADetailer puts the outer job's text back after its own jobs.
                self._drafts.clear()
            self._write(_Template(path, text.getvalue(), files))

    def _write(self, draft: _Template) -> None:
        draft.path.write_text(self._render(draft), "utf-8")
        if draft.files:
            self._drafts[draft.path.read_text("utf-8")] = draft

    def _render(self, draft: _Template) -> str:
        text = draft.text
        for placeholder, file in draft.files.items():
            if short_hash := self._short_hash(file):
                text = text.replace(placeholder, short_hash)
            else:
                text = re.sub(rf", Model hash: {placeholder}| \[{placeholder}\]|{placeholder}", "", text)
        return text
