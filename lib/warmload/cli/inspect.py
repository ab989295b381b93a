"""Say what a file is, from its header alone."""

import argparse
import json
from typing import Any

from ..common.console import printable
from ..common.units import format_bytes
from ..formats.contents import BARE_MODEL, EMA_PREFIX
from ..formats.quantisation import describe_storage
from ..formats.shards import header_of
from ..formats.weight_file import WeightFile, format_for
from ..hub.locate import locate
from ..system.identity import FileIdentity
from .options import MODEL_HELP

_SHOWN_METADATA_CHARACTERS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    facts = _facts(locate(options.path))
    print(json.dumps(facts, indent=2) if options.json else "\n".join(map(printable, _lines(facts))))


def _facts(file: FileIdentity) -> dict[str, Any]:
    header = header_of(file)
    contents, tensors = WeightFile(file, format_for(file.path), header).contents, header.tensors.values()
    return {
        "name": file.path.name,
        "description": str(contents),
        "kind": contents.kind,
        "architecture": contents.architecture,
        "quantisation": contents.quantisation,
        "text_encoders": [encoder.name for encoder in contents.family.encoders] if contents.family else [],
        "vae": contents.family.vae.name if contents.family and contents.family.vae else None,
        "missing_parts": list(contents.missing_parts),
        "belongs_in": contents.home_folder,
        "size": file.size,
        "shards": [shard.path.name for shard in file.shards],
        "tensors": len(tensors),
        "precision": describe_storage(header, header.tensors, contents.quantisation),
        "ema_bytes": sum(tensor.nbytes for tensor in tensors if tensor.name.startswith(EMA_PREFIX)),
        "trailing_bytes": header.trailing_bytes,
        "metadata": header.metadata,
    }


def _lines(facts: dict[str, Any]) -> list[str]:
    lines = [
        f"{facts['name']} is {facts['description']}.",
        f"  {format_bytes(facts['size'])} in {facts['tensors']} tensors, {facts['precision'] or 'no data'}",
    ]
    if facts["shards"]:
        lines.append(f"  It is in {len(facts['shards'])} shards. `warmload convert` merges them.")
    if facts["belongs_in"]:
        lines.append(f"  A web UI expects it in {facts['belongs_in']}.")
    lines += [f"  It has no {part}." for part in facts["missing_parts"]]
    if facts["kind"] == BARE_MODEL or facts["missing_parts"]:
        needs = facts["text_encoders"] + ([f"the VAE of {facts['vae']}"] if facts["vae"] else [])
        lines += [f"  Its family takes {', '.join(needs)}."] if needs else []
    if facts["ema_bytes"]:
        lines.append(f"  {format_bytes(facts['ema_bytes'])} are EMA weights, which a switch does not read.")
    if facts["trailing_bytes"]:
        lines.append(f"  {format_bytes(facts['trailing_bytes'])} of padding follow the last tensor.")
    for name, value in facts["metadata"].items():
        ellipsis = "..." if len(value) > _SHOWN_METADATA_CHARACTERS else ""
        lines.append(f"  {name}: {value[:_SHOWN_METADATA_CHARACTERS]}{ellipsis}")
    return lines
