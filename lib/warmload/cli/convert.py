"""Cast, prune or merge a model into one new safetensors file."""

import argparse
import json
import sys
import time

from tqdm import tqdm

from ..common.console import printable
from ..common.typed import existing_or_parsed
from ..common.units import format_bytes, format_seconds
from ..convert.output import require_room_for
from ..convert.plan import plan_conversion
from ..convert.run import convert
from ..convert.source import open_source
from ..formats.weight_file import refuse_gguf
from ..hub.locate import local_path
from ..hub.names import parse_hub_name
from .options import MODEL_HELP, CommandError, add_dtype_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=f"{MODEL_HELP}, or a folder of per-rank slices")
    parser.add_argument(
        "output", type=existing_or_parsed, metavar="OUTPUT", help="a .safetensors file that does not exist yet"
    )
    add_dtype_argument(parser)
    parser.add_argument("--drop-ema", action="store_true", help="leave out the EMA weights, which no image uses")
    parser.add_argument("--ranks", type=int, metavar="N", help="for per-rank slices: how many processes saved them")
    parser.add_argument("--files", type=int, metavar="N", help="with --ranks, if a rank wrote no file for some part")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    if parse_hub_name(options.output):
        raise CommandError("OUTPUT must be a file on this machine. Nothing is uploaded.")
    refuse_gguf(options.source)
    output = options.output.absolute()
    require_room_for(output, 0)  # Before a download is waited for.
    source = open_source(local_path(options.source, or_slices=True), options.ranks, options.files)
    plan = plan_conversion(source, options.dtype, drop_ema=options.drop_ema)
    files = len(source.file.files)
    began = time.perf_counter()
    with tqdm(total=plan.size, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        plan = convert(plan, output, advance)
    seconds = time.perf_counter() - began
    result = {
        "name": output.name,
        "size": plan.size,
        "source_size": source.file.size,
        "source_files": files,
        "tensors": len(plan.layout),
        "cast": plan.cast_tensors,
        "dropped": plan.dropped_tensors,
        "seconds": seconds,
        "warnings": plan.notes,
    }
    for note in plan.notes:
        print(f"warmload: note: {printable(note)}", file=sys.stderr)
    summary = (
        f"Wrote {output.name} in {format_seconds(seconds)}: {format_bytes(plan.size)} from "
        f"{format_bytes(source.file.size)} in {files} {'files' if files > 1 else 'file'}, {len(plan.layout)} tensors "
        f"({plan.cast_tensors} cast, {plan.dropped_tensors} dropped)."
    )
    print(json.dumps(result, indent=2) if options.json else printable(summary))
