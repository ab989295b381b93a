"""The small JSON files that outlive a restart."""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock

from .console import logger

Value = TypeVar("Value")

STATE_FOLDER = "warmload-state"  # In a web UI's data folder, which an update of the extension leaves alone.

_LOCK_SECONDS = 5
_RENAME_TRIES = 10


@dataclass(frozen=True)
class Encoded(Generic[Value]):
    """Data that is JSON already, with the value that reading it gives. It spares a large file's parsing."""

    text: str
    value: Value


class StateFile(Generic[Value]):
    """A JSON file of `{"version": N, "data": ...}`, replaced whole under a lock that two web UIs can share.

    A damaged file is set aside, and a newer version's is left alone. Neither stops anything, and
    nor does a folder that cannot be written: `problem` then says what is not being remembered.
    """

    def __init__(self, path: Path, version: int, parse: Callable[[Any], Value], empty: Value) -> None:
        """`parse` raises for data that is not what it should be."""
        self.path = path
        self.problem: str | None = None
        self._version = version
        self._parse = parse
        self._empty = empty
        self._lock = threading.Lock()
        self._may_write = True
        self._last_written: Encoded[Value] | None = None

    def read(self) -> Value:
        with self._lock:
            return self._read()

    def update(self, change: Callable[[Value], Any]) -> None:
        """`change` gets what the file holds now, which another process may have written."""
        with self._lock:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
                    current = self._read()
                    if self._may_write:
                        self._write(self._encode(change(current)))
            except (OSError, NotImplementedError) as error:  # The second: a file system without locks.
                self._complain(f"cannot be saved ({_cause(error)}), so it lasts only until a restart")

    def _encode(self, data: Any) -> str:
        if not isinstance(data, Encoded):
            return json.dumps({"version": self._version, "data": data})
        self._last_written = Encoded(f'{{"version": {self._version}, "data": {data.text}}}', data.value)
        return self._last_written.text

    def _read(self) -> Value:
        self._may_write = True
        try:
            content = self.path.read_bytes()
            if self._last_written is not None and content == self._last_written.text.encode():
                return self._last_written.value
            stored = json.loads(content)
            if stored["version"] <= self._version:
                return self._parse(stored["data"])
            self._may_write = False
            self._complain("was written by a newer Warmload, and is left alone")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self._may_write = False
            self._complain(f"cannot be read ({_cause(error)}), and is left alone")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            self._set_aside()
        return self._empty

    def _set_aside(self) -> None:
        aside = self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}")
        try:
            self.path.rename(aside)
            self._complain(f"was damaged, and is kept as {aside.name}")
        except OSError as error:
            self._may_write = False
            self._complain(f"is damaged, and cannot be set aside ({_cause(error)})")

    def _write(self, text: str) -> None:
        unfinished = self.path.with_suffix(".new")
        with unfinished.open("w", encoding="ascii") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        for _ in range(_RENAME_TRIES - 1):
            with suppress(PermissionError):  # On Windows, while a virus scanner or another web UI reads it.
                return os.replace(unfinished, self.path)
            time.sleep(0.05)
        return os.replace(unfinished, self.path)

    def _complain(self, predicate: str) -> None:
        if (problem := f"{self.path.name} {predicate}.") != self.problem:
            self.problem = problem
            logger.warning(problem)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or type(error).__name__
