"""From whatever a caller names to the files on this machine."""

import os

from ..common.typed import existing_or_parsed
from ..formats.shards import find_model
from ..system.identity import FileIdentity, PathLike
from .names import parse_hub_name


def locate(path: PathLike) -> FileIdentity:
    return find_model(local_path(path))


def local_path(path: PathLike, *, or_slices: bool = False) -> PathLike:
    """Downloads a hub model that is not in the hub's cache. Any other path is taken as people type it."""
    if (name := parse_hub_name(os.fsdecode(path).strip().strip("\"'"))) is None:
        return existing_or_parsed(path)
    from .models import fetch, fetch_for_merging  # Only a hub model imports the hub's client.

    return fetch_for_merging(name) if or_slices else fetch(name)
