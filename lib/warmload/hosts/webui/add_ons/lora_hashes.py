"""Whether and how a web UI will hash a LoRA."""

import ast
import sys
from functools import cache

from modules import shared

from ....formats.header import Header
from ....manager.roles import LORA, AddOn
from ..seams import definitions
from .requests import add_on_at


def where_hash_begins(add_on: AddOn, header: Header) -> int | None:
    if add_on.role != LORA or shared.cmd_opts.no_hashing:
        return None
    entry = getattr(sys.modules.get("networks"), "available_networks", {}).get(add_on.path.stem)
    if entry is None or getattr(entry, "hash", None) or add_on_at(LORA, entry.filename) != add_on:
        return None
    return header.data_start if add_on.path.suffix.lower() == ".safetensors" and _skips_header() else 0


@cache
def _skips_header() -> bool:
    """A1111 and reForge hash a LoRA as its trainer does. Forge and Neo hash the whole file."""
    return "addnet_hash_safetensors" in ast.unparse(definitions("modules.hashes")["sha256"])
