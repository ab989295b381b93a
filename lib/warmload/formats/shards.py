"""A model in several files, presented as one."""

import os
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath

from ..common.errors import CheckpointError, IncompleteError, explaining_os_errors, quoted
from ..system.clutter import is_clutter
from ..system.identity import SHARD_STRIDE, FileIdentity, PathLike, verified_usual_path
from ..system.stalls import unless_stalled
from .foreign import is_safetensors
from .header import Header, StoredTensor
from .index import RANK_FILE, is_index, is_one_of_several_shards, read_index, shards_in, stem_of_index
from .integrity import checked_header

USUAL_NAMES = tuple(
    f"{stem}.safetensors{ending}" for stem in ("model", "diffusion_pytorch_model") for ending in (".index.json", "")
)
_VARIANT = re.compile(r"(model|diffusion_pytorch_model)\.\w+\.safetensors")  # Such as fp16.
_HEADERS_AT_ONCE = 8  # Each costs a network volume several round trips.
_NAMED_IN_A_MESSAGE = 3
_ONE_VERSION = "Download the index and all its shards from one version of the model."


def find_model(path: PathLike) -> FileIdentity:
    """From a file, an index, or the folder that holds either."""
    path = Path(path).absolute()
    if unless_stalled(path, lambda: os.path.isdir(path)):
        with explaining_os_errors(path):
            path /= choose_model(path.name, os.listdir(path))
    file = FileIdentity.of(path := verified_usual_path(path))
    if not is_index(path.name):
        return file
    names = shards_in(file)
    if missing := [name for name in names if not os.path.exists(path.parent / name)]:
        raise IncompleteError(
            f"{path.name} lacks {len(missing)} of its {len(names)} shards: {_some(missing)}. "
            "Put them beside it, or let the download finish."
        )
    return file.with_shards([FileIdentity.of(path.parent / name) for name in names])


def choose_model(folder_name: str, file_names: Collection[str]) -> str:
    """The file that stands for a folder. Saving a model anew leaves its other form behind, so neither is preferred."""
    file_names = [name for name in file_names if not is_clutter(name)]
    indexes = [name for name in file_names if is_index(name)]
    files = [name for name in file_names if is_safetensors(name)]
    shards = list(filter(is_one_of_several_shards, files))
    whole = [name for name in files if name not in shards]
    usual = [name for name in USUAL_NAMES if name in file_names]
    if shards and not usual and not indexes:
        if any(map(RANK_FILE.fullmatch, shards)):
            raise CheckpointError(f"{folder_name} holds slices from several ranks. Merge them with `warmload convert`.")
        raise CheckpointError(f"{folder_name} has shards, but not their .safetensors.index.json. Download that too.")
    candidates = usual or indexes or whole
    if shards and any(map(is_index, candidates)):
        candidates += [name for name in whole if name not in candidates and not _VARIANT.fullmatch(name)]
    elif len(files) == 1 and files[0] in candidates:  # Its index lists only that file, or has outlived its shards.
        candidates = files
    if not candidates:
        raise CheckpointError(f"{folder_name} is a folder with no safetensors file or index. Choose a model's file.")
    if len(candidates) > 1:
        raise CheckpointError(f"{folder_name} is a folder with several models: {_some(candidates)}. Name one of them.")
    return candidates[0]


def merged_stem(relative: PurePath) -> str:
    """A name for all the shards, from the path of their index below a models folder. Most indexes share one name."""
    stem = "model" if RANK_FILE.fullmatch(relative.name) else stem_of_index(relative.name)
    folders = list(relative.parent.parts)
    if "snapshots" in folders[1:-1]:  # A hub cache: models--owner--repo/snapshots/commit.
        at = folders.index("snapshots", 1)
        folders[: at + 2] = [folders[at - 1].rpartition("--")[2]]
    return "-".join(folders if folders and f"{stem}.safetensors" in USUAL_NAMES else [*folders, stem])


def header_of(model: FileIdentity) -> Header:
    """That of a sharded model counts its offsets across all the shards."""
    return _header_of_shards(model) if model.shards else checked_header(model)


def _header_of_shards(model: FileIdentity) -> Header:
    index = FileIdentity.of(model.path)
    weight_map, headers = read_index(index), headers_of_shards(model.shards)
    tensors: dict[str, StoredTensor] = {}
    for shard, header in zip(model.shards, headers, strict=True):
        shard_name = shard.path.relative_to(model.path.parent).as_posix()
        for name, tensor in header.tensors.items():
            if weight_map.get(name, shard_name) == shard_name and tensors.setdefault(name, tensor) is not tensor:
                raise CheckpointError(
                    f"Two shards hold {quoted(name)}, and {model.path.name} does not say which counts. {_ONE_VERSION}"
                )
    if (lacking := next((name for name in weight_map if name not in tensors), None)) is not None:
        raise CheckpointError(
            f"{weight_map[lacking]} lacks {quoted(lacking)}, which its index puts there. {_ONE_VERSION}"
        )
    return joined(tensors, headers)


def headers_of_shards(shards: Sequence[FileIdentity]) -> list[Header]:
    def read(number: int) -> Header:
        header, base = checked_header(shards[number]), number * SHARD_STRIDE
        moved = {name: t._replace(start=base + t.start, end=base + t.end) for name, t in header.tensors.items()}
        return Header(moved, header.metadata, base + header.data_start, header.trailing_bytes)

    with ThreadPoolExecutor(_HEADERS_AT_ONCE, thread_name_prefix="warmload-headers") as pool:
        return list(pool.map(read, range(len(shards))))


def joined(tensors: dict[str, StoredTensor], headers: Sequence[Header]) -> Header:
    metadata = {key: value for header in reversed(headers) for key, value in header.metadata.items()}
    return Header(tensors, metadata, headers[0].data_start, sum(header.trailing_bytes for header in headers))


def _some(names: Collection[str]) -> str:
    rest = len(names) - _NAMED_IN_A_MESSAGE
    return ", ".join(sorted(names)[:_NAMED_IN_A_MESSAGE]) + (f" and {rest} more" if rest > 0 else "")
