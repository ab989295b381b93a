"""Test the models' disk and the GPU, and print a report for a bug tracker."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..common.state import STATE_FOLDER
from ..common.typed import existing_or_parsed
from ..common.units import format_bytes
from ..formats.foreign import is_safetensors
from ..manager.catalog.facts import KnownFacts
from ..manager.catalog.folder import largest_file, scan_folder
from ..manager.report import anonymous, machine_facts, markdown
from ..store.budget import cache_budget
from ..system.memory import measure_memory
from ..system.speed import measure_disk
from ..timing.history import History
from ..transfer.devices import upload_method
from .benchmark.uploads import measure_uploads
from .options import CommandError, add_device_argument, models_folder, state_folder_for, usable_device

_MODELS = "models/Stable-diffusion"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=existing_or_parsed, metavar="DIR", help="default: the surrounding web UI's")
    parser.add_argument(
        "--state", type=existing_or_parsed, metavar="DIR", help=f"the {STATE_FOLDER} folder, for recent loads"
    )
    add_device_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    models = models_folder(options.models)
    if options.state is not None and not options.state.is_dir():
        raise CommandError(f"{options.state} is not a folder.")
    device = usable_device(options.device)
    state = options.state or _find_state(models)
    model = _find_model(models, state)
    disk = measure_disk(model) if model else None
    uploads = _test_device(device)
    facts = machine_facts() | {
        "Automatic RAM budget now": format_bytes(cache_budget(measure_memory())),
        "Disk": str(disk or "Not tested, since no model was found. Name their folder with --models."),
        "Upload": _describe_uploads(uploads),
    }
    report = markdown(facts, History(state).file.read() if state else ())
    answer: dict[str, Any] = {
        "facts": {name: anonymous(fact) for name, fact in facts.items()},
        "disk": asdict(disk) if disk else None,
        "upload": None if isinstance(uploads, str) else uploads,
        "report": report,
    }
    print(json.dumps(answer, indent=2) if options.json else report.rstrip())


def _surroundings() -> Iterator[Path]:
    """A web UI's folder is around the extension, and usually around the terminal too."""
    for start in (Path.cwd() / "here", Path(__file__).resolve()):
        yield from start.parents


def _find_state(models: Path | None) -> Path | None:
    candidates = [folder / STATE_FOLDER for folder in _surroundings()]
    candidates += [state_folder_for(models)] if models else []
    return next((folder for folder in candidates if folder.is_dir()), None)


def _find_model(folder: Path | None, state: Path | None) -> Path | None:
    """The largest, which gives the steadiest figures."""
    if folder is None and state is not None:
        known = KnownFacts(state)  # It also knows the folders that the web UI's flags name.
        known.load()
        if (largest := known.largest_file()) is not None:
            return largest
    folder = folder or next((each / _MODELS for each in _surroundings() if (each / _MODELS).is_dir()), None)
    if folder is None:
        return None
    scan = scan_folder(folder, lambda name: is_safetensors(name) or name.lower().endswith((".gguf", ".ckpt")))
    if "" in scan.problems:
        raise CommandError(f"{folder}: {scan.problems['']}")
    return largest_file(scan.files.values())


def _test_device(device: torch.device) -> dict[str, float] | str:
    """The speeds, or why there are none."""
    if device.type == "cpu":
        return "Not tested, since no GPU is in use."
    upload_method(device)  # The self-check. Its result is among the machine's facts.
    try:
        return measure_uploads(device)
    except torch.cuda.OutOfMemoryError:
        return "Not tested, since VRAM is full. Close the web UI and try again."


def _describe_uploads(uploads: dict[str, float] | str) -> str:
    if isinstance(uploads, str):
        return uploads
    return "; ".join(f"{way}: {format_bytes(speed)}/s" for way, speed in uploads.items())
