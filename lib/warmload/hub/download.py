"""One file from the hub into its cache.

The hub's client gives the addresses, the metadata, the session and the errors. The transfer is ours, because
`hf_hub_download` and its `http_get` fall short in these ways:

- They never check a file in the cache against its SHA-256.
- Version 0.25 does not try again after HTTP 429, and appends the whole file if a server ignores the range.
- Version 2 deletes an interrupted download, waits as long as a server says, and logs the signed address.
"""

import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import REGEX_SHA256
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm

from ..common.errors import CheckpointError
from ..common.units import KIB
from .cache import HubCache, is_commit
from .names import HubName
from .retries import InterruptedTransferError, is_temporary, with_retries

_CHUNK_BYTES = 256 * KIB
_LARGEST_PLAIN_DOWNLOAD = 50 * 10**9  # The hub serves larger files only through Xet.
_ETAG = re.compile(r"\w[\w.-]{0,200}", re.ASCII)


class Download:
    """One file's transfer. Creating it asks the hub for the file's commit, size and address."""

    def __init__(self, cache: HubCache, name: HubName, commit: str | None) -> None:
        """With a `commit`, the file comes from that, wherever the revision has moved meanwhile."""
        self._cache = cache
        self._name = name
        self._url = hf_hub_url(name.repo, name.path, revision=commit or name.revision)
        self._remote: Any = with_retries(name, self._fetch_metadata)
        self._is_fresh = True

    @property
    def commit(self) -> str:
        return str(self._remote.commit_hash)

    def run(self) -> None:
        remote, path = self._remote, self._name.path
        if (remote.size or 0) > _LARGEST_PLAIN_DOWNLOAD:
            with_retries(self._name, lambda: hf_hub_download(self._name.repo, path, revision=self.commit))
            return
        with self._cache.making_blob(remote.etag, self.commit, path) as unfinished:
            if unfinished is not None:
                with_retries(self._name, lambda: self._resume(unfinished), lambda: _size_of(unfinished))
                self._verify(unfinished)

    def _fetch_metadata(self) -> Any:
        with _raising_at_once():
            remote = get_hf_file_metadata(self._url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if not is_commit(remote.commit_hash or "") or not _ETAG.fullmatch(remote.etag or ""):
            raise CheckpointError(
                f"The answer for {self._name} did not come from a hub. Check HF_ENDPOINT, and any proxy or login page."
            )
        return remote

    def _resume(self, unfinished: Path) -> None:
        remote = self._remote if self._is_fresh else self._fetch_metadata()  # A signed address expires.
        self._is_fresh = False
        if remote.etag != self._remote.etag:
            raise CheckpointError(f"{self._name} changed at the hub during its download. Load it again.")
        with unfinished.open("ab") as file:
            if file.tell() == remote.size:
                return
            start = file.tell() if file.tell() < (remote.size or 0) else 0
            with self._get(urljoin(self._url, remote.location), start) as (is_partial, chunks):
                if not is_partial:
                    start = 0
                file.truncate(start)
                title = self._name.path.rpartition("/")[2]
                with tqdm(desc=title, total=remote.size, initial=start, unit="B", unit_scale=True) as bar:
                    for chunk in chunks:
                        file.write(chunk)
                        bar.update(len(chunk))
            file.flush()
            os.fsync(file.fileno())
        if _size_of(unfinished) < (remote.size or 0):
            raise InterruptedTransferError

    @contextmanager
    def _get(self, url: str, start: int) -> Iterator[tuple[bool, Iterator[bytes]]]:
        """Gives whether the server sends only the bytes from `start` on, and the chunks."""
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        if start:
            headers["Range"] = f"bytes={start}-"
        is_file_server = urlsplit(url)[:2] != urlsplit(self._url)[:2]
        if is_file_server:  # It needs no token.
            headers.pop("authorization", None)
        session: Any = get_session()
        options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        if _is_httpx(session):
            request = session.stream("GET", url, follow_redirects=True, **options)
        else:
            request = session.get(url, stream=True, **options)
        with request as response:
            if response.status_code == 403 and is_file_server:  # Its signed address has expired.
                raise InterruptedTransferError
            hf_raise_for_status(response)
            chunks = response.iter_bytes if _is_httpx(session) else response.iter_content
            yield response.status_code == 206, chunks(_CHUNK_BYTES)

    def _verify(self, unfinished: Path) -> None:
        """The hub names a large file by its SHA-256. A resumed one may have lived through a power cut."""
        etag, size = self._remote.etag, _size_of(unfinished)
        is_sound = self._remote.size in (None, size)
        if is_sound and REGEX_SHA256.fullmatch(etag) and _sha256_of(unfinished) != etag:
            # A repository whose commits are SHA-256 names its small files as git does.
            is_sound = len(self.commit) == len(etag) and _sha256_of(unfinished, b"blob %d\0" % size) == etag
        if not is_sound:
            unfinished.unlink()
            raise CheckpointError(f"{self._name} arrived damaged, and was thrown away. Load it again.")


@contextmanager
def _raising_at_once() -> Iterator[None]:
    """Some clients around version 1 would ask a busy hub five more times, whatever wait it has stated."""
    our_thread = threading.get_ident()

    def check(response: Any, **options: Any) -> None:
        # All threads share one httpx session.
        if is_temporary(response.status_code) and threading.get_ident() == our_thread:
            response.raise_for_status()

    session: Any = get_session()
    hooks = (session.event_hooks if _is_httpx(session) else session.hooks)["response"]
    hooks.append(check)
    try:
        yield
    finally:
        hooks.remove(check)


def _is_httpx(session: Any) -> bool:
    """Before version 1, the client is built on requests."""
    return hasattr(session, "event_hooks")


def _sha256_of(path: Path, prefix: bytes = b"") -> str:
    digest = hashlib.sha256(prefix)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
