"""Time cold, cached and warm loads beside safetensors and a plain read."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from ..common.console import printable
from ..common.units import format_bytes, format_seconds, format_speed
from ..formats.shards import header_of
from ..hub.locate import locate
from ..transfer.devices import upload_method
from .benchmark.cases import STATES, Benchmark, WrongResultError
from .options import MODEL_HELP, CommandError, add_device_argument, add_dtype_argument, usable_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=MODEL_HELP)
    add_device_argument(parser)
    add_dtype_argument(parser)
    parser.add_argument("--runs", type=int, default=3, help="of each case (default: 3)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    if options.runs < 1:
        raise CommandError("--runs must be 1 or more.")
    device = usable_device(options.device)
    models = list(map(locate, options.paths))
    for model in models:  # A bad last file must not cost the minutes spent on the others.
        header_of(model)
    results = []
    for model in models:
        results.append(_measure(model.path, device, options.dtype, options.runs))
        if not options.json:
            print("\n".join(map(printable, _lines(results[-1]))), flush=True)
    if options.json:
        print(json.dumps(results, indent=2))


def _measure(path: Path, device: torch.device, dtype: torch.dtype | None, runs: int) -> dict[str, Any]:
    rows = []
    try:
        benchmark = Benchmark(path, device, dtype)
        for state in STATES:
            cases = benchmark.cases(state)
            benchmark.measure(cases, runs)
            rows += [{"state": c.state, "loader": c.loader, "seconds": c.median, "runs": c.seconds} for c in cases]
    except WrongResultError as error:
        raise CommandError(str(error)) from error
    except torch.cuda.OutOfMemoryError as error:
        raise CommandError(f"{path.name} does not fit {device}. Try --dtype fp16 or --device cpu.") from error
    return {
        "name": path.name,
        "size": benchmark.file.size,
        "device": _describe(device),
        "cases": rows,
        "skipped": benchmark.skipped,
    }


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    gpu = f"{torch.cuda.get_device_name(device)}; " if device.type == "cuda" else ""
    return f"{device} ({gpu}{upload_method(device).explanation})"


def _lines(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['name']}, {format_bytes(result['size'])}, onto {result['device']}"]
    for case in result["cases"]:
        spread = f"{format_seconds(min(case['runs']))} to {format_seconds(max(case['runs']))}"
        speed = format_speed(result["size"], case["seconds"])
        lines.append(
            f"  {case['state']:<7}{case['loader']:<30}{format_seconds(case['seconds']):>8}{speed:>12}  ({spread})"
        )
    return lines + [f"  Skipped {reason}." for reason in result["skipped"]]
