"""Check that loads give exact bytes on this machine, time them, and print a report for a bug tracker."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from ..check.machine import DISK, UPLOAD, MachineCheck
from ..common.state import STATE_FOLDER
from ..common.typed import existing_or_parsed
from ..common.units import MIB, format_bytes
from ..formats.foreign import is_safetensors
from ..manager.catalog.facts import KnownFacts
from ..manager.catalog.folder import largest_first, scan_folder
from ..manager.report import as_json, machine_facts, markdown
from ..store.budget import cache_budget, explain_budget
from ..system.memory import measure_memory
from ..timing.history import History
from .options import CommandError, add_device_argument, models_folder, state_folder_for, usable_device

_MODELS = "models/Stable-diffusion"
_BYTES_OF_RESERVE = 192 * MIB  # Less than what would make the cache of a running web UI give way.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=existing_or_parsed, metavar="DIR", help="default: the surrounding web UI's")
    parser.add_argument(
        "--state", type=existing_or_parsed, metavar="DIR", help=f"the {STATE_FOLDER} folder, for recent loads"
    )
    add_device_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--strict", action="store_true", help="exit with status 1 if any check fails")


def run(options: argparse.Namespace) -> None:
    models = models_folder(options.models)
    if options.state is not None and not options.state.is_dir():
        raise CommandError(f"{options.state} is not a folder.")
    device = usable_device(options.device)
    state = options.state or _find_state(models)
    budget = cache_budget(memory := measure_memory())
    ram_bytes = max(budget, min(_BYTES_OF_RESERVE, memory.available // 2))
    check = MachineCheck(device, _find_models(models, state), ram_bytes, is_in_web_ui=False)
    _run_with_progress(check)

    findings = check.findings
    facts = machine_facts() | {
        "Automatic RAM budget now": format_bytes(budget),
        "Reason for the budget": explain_budget(memory, 0, 0, None),
    }
    report = markdown(facts, History(state).file.read() if state else (), findings=findings)
    facts |= {each.name: each.detail for each in findings.checks if each.name in (DISK, UPLOAD)}
    print(json.dumps(as_json(facts, findings, report), indent=2) if options.json else report.rstrip())
    if findings.failures and (options.strict or DISK in findings.failures):  # An unreadable file fails any command.
        raise CommandError(f"These checks have failed: {'; '.join(findings.failures)}.")


def _run_with_progress(check: MachineCheck) -> None:
    """Only a terminal gets the bar."""
    with tqdm(total=len(check.steps()), bar_format="{n} of {total} done. {desc}", leave=False, disable=None) as bar:

        def show(name: str) -> None:
            bar.n = len(check.findings.checks)
            bar.set_description_str(name)

        check.run(show)


def _surroundings() -> Iterator[Path]:
    """A web UI's folder is around the extension, and usually around the terminal too."""
    for start in (Path.cwd() / "here", Path(__file__).resolve()):
        yield from start.parents


def _find_state(models: Path | None) -> Path | None:
    candidates = [folder / STATE_FOLDER for folder in _surroundings()]
    candidates += [state_folder_for(models)] if models else []
    return next((folder for folder in candidates if folder.is_dir()), None)


def _find_models(folder: Path | None, state: Path | None) -> list[Path]:
    """The largest first, since it gives the steadiest figures."""
    if folder is None and state is not None:
        known = KnownFacts(state)  # It also knows the folders that the web UI's flags name.
        known.load()
        if (largest := known.largest_file()) is not None:
            folder = largest.parent
    folder = folder or next((each / _MODELS for each in _surroundings() if (each / _MODELS).is_dir()), None)
    if folder is None:
        return []
    scan = scan_folder(folder, lambda name: is_safetensors(name) or name.lower().endswith((".gguf", ".ckpt")))
    if "" in scan.problems:
        raise CommandError(f"{folder}: {scan.problems['']}")
    return largest_first(scan.files.values())
