"""Text encoders and VAEs that come in shards, as entries in the list of modules.

Each is listed under an alias, a path where no file is. If the host meets one without us, it finds nothing.
Given the index itself, it would take that for a damaged model and rename it.
"""

import os
from pathlib import Path
from typing import Any

from ...api import load_file
from ...formats.index import is_index
from ...formats.shards import find_model, header_of, merged_stem
from ...system.clutter import is_clutter
from ...system.identity import FileIdentity, verified_usual_path
from ..patches import Function

_ENDING = " (shards).safetensors"


def list_modules(original: Function, base_path: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `find_files_with_extensions`."""
    files = original(base_path, *args, **kwargs)
    for folder, subfolders, names in os.walk(base_path):
        subfolders[:] = [name for name in subfolders if not is_clutter(name)]
        for index in (Path(folder, name) for name in names if is_index(name) and not is_clutter(name)):
            alias = merged_stem(index.relative_to(base_path)) + _ENDING
            files.setdefault(alias, str(index / alias))  # Below a file, so nothing can ever be there.
    return files


def is_alias(filename: object) -> bool:
    return isinstance(filename, str) and filename.endswith(_ENDING) and is_index(Path(filename).parent.name)


def identity_of(filename: str) -> FileIdentity:
    return find_model(Path(filename).parent) if is_alias(filename) else FileIdentity.of(verified_usual_path(filename))


def read(alias: str, *, return_metadata: bool = False, **options: Any) -> Any:
    """As the host's reader would. It serves a selection also while Warmload is switched off."""
    model = identity_of(alias)
    tensors = load_file(model.path, options.get("device") or "cpu")
    return (tensors, header_of(model).metadata or None) if return_metadata else tensors
