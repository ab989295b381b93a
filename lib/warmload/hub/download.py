"""One file from the hub into its cache.

`hf_hub_download` would do this, but its newer versions start again after an interruption, and its
waits for a rate limit have no bound. So we use its client, and keep to its cache's layout and locks.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm
from huggingface_hub.utils.sha import sha_fileobj

from ..common.errors import CheckpointError
from ..common.units import KIB
from .cache import HubCache
from .names import HubName
from .retries import InterruptedTransferError, persistently

_CHUNK_BYTES = 256 * KIB
_LARGEST_PLAIN_DOWNLOAD = 50 * 10**9  # The hub serves larger files only through Xet.
_ETAG = re.compile(r"\w[\w.-]{0,200}", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")


class Download:
    def __init__(self, cache: HubCache, name: HubName, commit: str | None) -> None:
        """With a `commit`, the file comes from that, wherever the revision has moved meanwhile."""
        self._cache = cache
        self._name = name
        self._url = hf_hub_url(name.repo, name.path, revision=commit or name.revision)
        self._remote: Any = persistently(name, self._ask)
        self._is_fresh = True

    @property
    def commit(self) -> str:
        return str(self._remote.commit_hash)

    def run(self) -> None:
        remote, path = self._remote, self._name.path
        if (remote.size or 0) > _LARGEST_PLAIN_DOWNLOAD:
            persistently(self._name, lambda: hf_hub_download(self._name.repo, path, revision=self.commit))
            return
        with self._cache.making_blob(remote.etag, self.commit, path) as unfinished:
            if unfinished is not None:
                persistently(self._name, lambda: self._continue(unfinished), lambda: _size_of(unfinished))
                self._verify(unfinished)

    def _ask(self) -> Any:
        with _raising_at_once():
            remote = get_hf_file_metadata(self._url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if not self._cache.is_commit(remote.commit_hash or "") or not _ETAG.fullmatch(remote.etag or ""):
            raise CheckpointError(
                f"The answer for {self._name} did not come from a hub. Check HF_ENDPOINT, and any proxy or login page."
            )
        return remote

    def _continue(self, unfinished: Path) -> None:
        remote = self._remote if self._is_fresh else self._ask()  # A signed address expires.
        self._is_fresh = False
        if remote.etag != self._remote.etag:
            raise CheckpointError(f"{self._name} changed at the hub during its download. Load it again.")
        with unfinished.open("ab") as file:
            if file.tell() == remote.size:
                return
            start = file.tell() if file.tell() < (remote.size or 0) else 0
            with self._get(urljoin(self._url, remote.location), start) as (is_partial, chunks):
                file.truncate(start := start * is_partial)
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
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        if is_file_server := urlsplit(url)[:2] != urlsplit(self._url)[:2]:  # It needs no token.
            headers.pop("authorization", None)
        session: Any = get_session()
        options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        is_httpx = callable(session.stream)  # Before version 1, the client is built on requests.
        with (
            session.stream("GET", url, follow_redirects=True, **options)
            if is_httpx
            else session.get(url, stream=True, **options)
        ) as response:
            if response.status_code == 403 and is_file_server:  # Its signed address has expired.
                raise InterruptedTransferError
            hf_raise_for_status(response)
            chunks = response.iter_bytes if is_httpx else response.iter_content
            yield response.status_code == 206, chunks(_CHUNK_BYTES)

    def _verify(self, unfinished: Path) -> None:
        """The hub names a large file by its SHA-256. A resumed one may have lived through a power cut."""
        is_sound = self._remote.size in (None, _size_of(unfinished))
        if is_sound and _SHA256.fullmatch(self._remote.etag):
            with unfinished.open("rb") as file:
                is_sound = sha_fileobj(file).hex() == self._remote.etag
        if not is_sound:
            unfinished.unlink()
            raise CheckpointError(f"{self._name} arrived damaged, and was thrown away. Load it again.")


@contextmanager
def _raising_at_once() -> Iterator[None]:
    """The last clients before version 1 would ask a busy hub five more times, whatever wait it has stated."""

    def check(response: Any, **options: Any) -> None:
        hf_raise_for_status(response)

    hooks = getattr(get_session(), "hooks", {}).get("response", [])  # Of requests, with a session for each thread.
    hooks.append(check)
    try:
        yield
    finally:
        hooks.remove(check)


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
