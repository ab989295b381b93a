"""One repository's place in the Hugging Face cache."""

import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from ..common.console import hub_logger

_QUIET_WAIT_SECONDS = 2
_POLL_SECONDS = 0.2


def is_commit(text: str) -> bool:
    return REGEX_COMMIT_HASH.fullmatch(text) is not None


class HubCache:
    """One repository's files and locks in the cache, and our own notes on it, which save requests."""

    def __init__(self, repo: str) -> None:
        root = Path(constants.HF_HUB_CACHE).expanduser().absolute()
        folder_name = repo_folder_name(repo_id=repo, repo_type="model")
        self._repo = repo
        self._folder = root / folder_name
        self._locks = root / ".locks" / folder_name
        self._notes = self._locks / "warmload"  # The hub's tools take a folder with nothing else for a damaged model.

    def commit_of(self, revision: str) -> str | None:
        with suppress(OSError, ValueError):
            commit = revision if is_commit(revision) else (self._folder / "refs" / revision).read_text().strip()
            return commit if is_commit(commit) else None
        return None

    def commits_of(self, revision: str) -> list[str]:
        """The current one, then those that we downloaded from before the revision moved."""
        commits = [self.commit_of(revision) or "", *self._read_list(f"commits-1/{revision}")]
        return list(dict.fromkeys(filter(is_commit, commits)))

    def note_commit(self, revision: str, commit: str) -> None:
        if self.commit_of(revision) != commit:
            self._write_list(f"commits-1/{revision}", [commit, *self.commits_of(revision)])
            _replace_text(self._folder / "refs" / revision, commit)

    def path_of(self, commit: str, path: str) -> Path:
        return self._folder / "snapshots" / commit / path

    def listing(self, commit: str) -> list[str]:
        return self._read_list(f"files-1/{commit}")

    def last_listed(self, revision: str) -> tuple[str | None, float]:
        """The commit, and how many seconds ago."""
        with suppress(ValueError):
            commit, at = self._read_list(f"listed-1/{revision}")
            if is_commit(commit):
                return commit, abs(time.time() - float(at))
        return None, math.inf

    def note_listing(self, revision: str, commit: str, paths: list[str]) -> None:
        self._write_list(f"files-1/{commit}", paths)
        self._write_list(f"listed-1/{revision}", [commit, str(time.time())])

    def repository_lock(self) -> AbstractContextManager[None]:
        """Of many processes, one asks the hub, and the others then find the model in the cache."""
        return self._locked("warmload")

    def last_failure(self) -> list[str]:
        """Its time and its message."""
        return self._read_list("failure-1")

    def note_failure(self, message: str) -> None:
        self._write_list("failure-1", [str(time.time_ns()), message])

    @contextmanager
    def making_blob(self, etag: str, commit: str, path: str) -> Iterator[Path | None]:
        """The file to append to, or None if the blob is there. Afterwards the snapshot has it."""
        blob, pointer = self._folder / "blobs" / etag, self.path_of(commit, path)
        for folder in (blob.parent, pointer.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with self._locked(etag):
            unfinished = None if blob.exists() or pointer.exists() else blob.with_name(f"{etag}.incomplete")
            yield unfinished
            if unfinished is not None:
                os.replace(unfinished, blob)
            if not pointer.exists():
                pointer.unlink(missing_ok=True)  # A link whose blob was removed.
                _link(blob, pointer, is_new=unfinished is not None)

    def _read_list(self, name: str) -> list[str]:
        with suppress(OSError, ValueError):
            items = json.loads((self._notes / f"{name}.json").read_bytes())
            return items if isinstance(items, list) and all(isinstance(item, str) for item in items) else []
        return []

    def _write_list(self, name: str, items: list[str]) -> None:
        _replace_text(self._notes / f"{name}.json", json.dumps(items))

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        self._locks.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._locks / f"{name}.lock", mode=0o664)  # As the hub's client has it, for a shared cache.
        with ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(timeout=_QUIET_WAIT_SECONDS))
            except Timeout:
                hub_logger.info("Waiting for another process that is downloading from %s.", self._repo)
                stack.enter_context(lock.acquire(poll_interval=_POLL_SECONDS))
            yield


def _link(blob: Path, pointer: Path, *, is_new: bool) -> None:
    if not getattr(constants, "HF_HUB_DISABLE_SYMLINKS", False):  # Older clients lack it.
        with suppress(OSError):  # Windows allows links only in developer mode.
            pointer.symlink_to(os.path.relpath(blob, pointer.parent))
            return
    if is_new:
        os.replace(blob, pointer)
    else:  # Other snapshots may link to it.
        unfinished = blob.with_name(f"{blob.name}.incomplete")
        shutil.copyfile(blob, unfinished)
        os.replace(unfinished, pointer)


def _replace_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.new")
    unfinished.write_text(text)
    os.replace(unfinished, path)
