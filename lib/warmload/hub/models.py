"""A whole model from the hub: a file, or an index with its shards."""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from json import JSONDecodeError
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, constants

from ..common.errors import CheckpointError
from ..formats.index import RANK_FILE, is_index, shards_in
from ..formats.shards import USUAL_NAMES, choose_model
from ..formats.weight_file import format_for
from ..system.identity import FileIdentity
from .cache import HubCache, is_commit
from .download import Download
from .names import HubName, is_plain
from .retries import GivenUpError, with_retries

_OTHER_FORMATS = (".ckpt", ".bin", ".pt", ".pth", ".gguf", ".onnx")
_LISTING_SECONDS = 3600
_MISS_SECONDS = 30  # For a folder that it lacks, which may have been uploaded since.


def fetch(name: HubName) -> Path:
    """The model's file or index in the cache. One that is there costs no request, and is not updated."""
    if name.path.lower().endswith(_OTHER_FORMATS):
        raise CheckpointError(f"{name} is not a safetensors file. Name the model's safetensors version.")
    cache = HubCache(name.repo)
    if (path := _cached(cache, name)) is not None:
        return path
    with _locked_for_download(cache, name) as raise_shared_failure:
        if (path := _cached(cache, name)) is not None:
            return path
        raise_shared_failure()
        return _download(cache, name)


def fetch_for_merging(name: HubName) -> Path:
    """Like `fetch`, but a folder of per-rank slices, or one of them, gives them all."""
    is_rank_file = RANK_FILE.fullmatch(posixpath.basename(name.path)) is not None
    if not is_rank_file and (name.path.lower().endswith(_OTHER_FORMATS) or format_for(name.path).is_streamed):
        return fetch(name)
    cache = HubCache(name.repo)
    folder = replace(name, path=posixpath.dirname(name.path)) if is_rank_file else name
    for commit in cache.commits_of(name.revision):
        slices = [cache.path_of(commit, path) for path in _slices_in(folder, cache.listing(commit))]
        if slices and all(map(os.path.isfile, slices)):
            return slices[0]
    if not is_rank_file and (path := _cached(cache, name)) is not None:
        return path
    with _locked_for_download(cache, name) as raise_shared_failure:
        raise_shared_failure()
        commit, listing = _list(cache, folder)
        if paths := _slices_in(folder, listing):
            _download_all(cache, name, commit, paths)
            return cache.path_of(commit, paths[0])
    return fetch(name)


@contextmanager
def _locked_for_download(cache: HubCache, name: HubName) -> Iterator[Callable[[], None]]:
    """Gives a check that raises if another process gave up on the hub while we waited, so that waits do not add up."""
    earlier = cache.last_failure()

    def raise_shared_failure() -> None:
        if (failure := cache.last_failure()) and failure != earlier:
            raise CheckpointError(failure[-1])

    try:
        with cache.repository_lock():
            try:
                yield raise_shared_failure
            except GivenUpError as error:
                cache.note_failure(str(error))
                raise
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise CheckpointError(
            f"{name} could not be saved in the hub cache: {cause}. Make room there, or move it with HF_HUB_CACHE."
        ) from None


def _cached(cache: HubCache, name: HubName) -> Path | None:
    for commit in cache.commits_of(name.revision):
        candidates = [name.path]
        if not format_for(name.path).is_streamed:
            candidates = [posixpath.join(name.path, usual) for usual in USUAL_NAMES]
            with suppress(CheckpointError):  # The listing may be unknown, or older than the folder.
                candidates = [_choose(name, cache.listing(commit))]
        path = next((path for path in candidates if os.path.isfile(cache.path_of(commit, path))), None)
        if path is not None and all(os.path.isfile(cache.path_of(commit, s)) for s in _shards(cache, commit, path)):
            return cache.path_of(commit, path)
    return None


def _download(cache: HubCache, name: HubName) -> Path:
    commit = None
    if not format_for(name.path).is_streamed:
        commit, listing = _list(cache, name)
        name = replace(name, path=_choose(name, listing))
    if commit is None or not cache.path_of(commit, name.path).is_file():
        first = Download(cache, name, commit)
        commit = first.commit
        first.run()
    _download_all(cache, name, commit, _shards(cache, commit, name.path))
    return cache.path_of(commit, name.path)


def _download_all(cache: HubCache, name: HubName, commit: str, paths: list[str]) -> None:
    for path in paths:
        if not cache.path_of(commit, path).is_file():
            Download(cache, replace(name, path=path), commit).run()
    cache.note_commit(name.revision, commit)  # Last, so that a failure leaves the earlier version usable.


def _list(cache: HubCache, name: HubName) -> tuple[str, list[str]]:
    """The commit of a revision, and the paths of its files. Only a folder needs them."""
    commit, age = cache.last_listed(name.revision)
    if commit is not None and (listing := cache.listing(commit)):
        lifetime = _LISTING_SECONDS if _in_folder(name, listing) else _MISS_SECONDS
        if age < lifetime:
            return commit, listing
    info = with_retries(name, lambda: _model_info(name))
    if info is None or not info.sha or not is_commit(info.sha):
        raise CheckpointError(f"The list of files of {name.repo} did not come from a hub. Check HF_ENDPOINT.")
    listing = [file.rfilename for file in info.siblings or () if is_plain(file.rfilename)]
    cache.note_listing(name.revision, info.sha, listing)
    return info.sha, listing


def _model_info(name: HubName) -> ModelInfo | None:
    try:  # Without a timeout, the client waits for ever.
        return HfApi().model_info(name.repo, revision=name.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except JSONDecodeError:  # Such as a login page.
        return None


def _slices_in(folder: HubName, listing: list[str]) -> list[str]:
    names = _in_folder(folder, listing)
    slices = [] if any(map(is_index, names)) else sorted(filter(RANK_FILE.fullmatch, names))
    return [posixpath.join(folder.path, name) for name in slices]


def _in_folder(name: HubName, listing: list[str]) -> list[str]:
    return [posixpath.basename(path) for path in listing if posixpath.dirname(path) == name.path]


def _choose(name: HubName, listing: list[str]) -> str:
    if name.path in listing:
        raise CheckpointError(f"{name} is neither a safetensors file nor an index. Name one of those, or their folder.")
    if name.path and not any(path.startswith(f"{name.path}/") for path in listing):
        raise CheckpointError(f"{name} was not found: the repository has no such folder. Check its spelling.")
    return posixpath.join(name.path, choose_model(str(name), _in_folder(name, listing)))


def _shards(cache: HubCache, commit: str, path: str) -> list[str]:
    if not is_index(posixpath.basename(path)):
        return []
    shards = shards_in(FileIdentity.of(cache.path_of(commit, path)))
    return [posixpath.join(posixpath.dirname(path), shard) for shard in shards]
