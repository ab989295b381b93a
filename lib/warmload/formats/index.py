"""The JSON file that says which shard holds each tensor, and the names that shards go by."""

import json
import re
from functools import lru_cache
from pathlib import PureWindowsPath

from ..common.console import printable
from ..common.errors import CheckpointError, explaining_os_errors, quoted
from ..system.identity import FileIdentity
from ..system.stalls import unless_stalled
from .bounded_json import BeyondLimitsError, parse_json
from .foreign import describe_foreign

MAX_INDEX_BYTES = 100_000_000
MAX_SHARDS = 10_000
_LONGEST_PATH = 1000

# diffusers puts a variant, such as fp16, before or after "index".
_INDEX = re.compile(r"(.+)\.safetensors(?:\.(\w+))?\.index(?:\.(\w+))?\.json", re.IGNORECASE)
_SHARD = re.compile(r".+-\d{5}-of-(\d{5,6})(\.\w+)?\.safetensors", re.IGNORECASE)
RANK_FILE = re.compile(r"shard-(?P<rank>\d+)-model-(?P<part>\d+)-of-(?P<parts>\d{1,5})\.safetensors")


def is_index(file_name: str) -> bool:
    return _INDEX.fullmatch(file_name) is not None


def stem_of_index(file_name: str) -> str:
    match = _INDEX.fullmatch(file_name)
    return ".".join(filter(None, match.groups())) if match else file_name


def is_one_of_several_shards(file_name: str) -> bool:
    match = _SHARD.fullmatch(file_name)
    return match is not None and (int(match[1]) > 1 or RANK_FILE.fullmatch(file_name) is not None)


@lru_cache(maxsize=1)  # A load asks twice.
def read_index(index: FileIdentity) -> dict[str, str]:
    """Each tensor's shard, as a path below the index's folder."""
    name = index.path.name
    if index.size > MAX_INDEX_BYTES:
        raise CheckpointError(f"{name} is far too large to be an index of shards. Download it again.")
    with explaining_os_errors(index.path):
        text = unless_stalled(index.path, index.path.read_bytes)
    index.require_unchanged()  # Or another file's text would be remembered as this one's.
    return parse_index(name, text)


def parse_index(name: str, text: bytes) -> dict[str, str]:
    try:
        encoding = json.detect_encoding(text)  # Windows' editors add a byte-order mark, and PowerShell writes UTF-16.
        weight_map = parse_json(text if encoding == "utf-8" else text.decode(encoding).encode())["weight_map"]
    except BeyondLimitsError as limit:
        raise CheckpointError(f"{name} is no real index: it {limit}. Download it again.") from None
    except ValueError as error:
        if not text or text.lstrip().startswith((b"<", b"version https:")):
            raise CheckpointError(f"{name} {describe_foreign(text[:64])}") from None
        where = f" (line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise CheckpointError(f"{name} is not valid JSON{where}. Download it again.") from None
    except (KeyError, TypeError):
        weight_map = None
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise CheckpointError(f"{name} has no weight_map from tensors to files, so it is no index. Download it again.")
    shards = set(weight_map.values())
    if len(shards) > MAX_SHARDS:
        raise CheckpointError(f"{name} lists {len(shards)} shards, and the limit is {MAX_SHARDS}. Download it again.")
    paths = {shard: _inside_folder(name, shard) for shard in shards}
    return {tensor: paths[shard] for tensor, shard in weight_map.items()}


@lru_cache(maxsize=4096)  # A polled folder asks every few seconds.
def shards_in(index: FileIdentity) -> tuple[str, ...]:
    return tuple(sorted(set(read_index(index).values())))


def _inside_folder(index_name: str, shard: str) -> str:
    """By its spelling alone, since a hub cache's shards are links that lead out of the folder."""
    # Windows' rules are the stricter on every system.
    parts = PureWindowsPath(shard).parts if len(shard) <= _LONGEST_PATH else ()
    is_outside = shard.startswith(("/", "\\")) or any(":" in part or not part.strip(". ") for part in parts)
    if is_outside or not parts or printable(shard) != shard:
        raise CheckpointError(
            f"{index_name} names a file outside its folder, {quoted(shard)}, so it is refused. "
            "Get the model from a source that you trust."
        )
    return "/".join(parts)
