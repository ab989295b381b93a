"""Keeping the log of loads across restarts."""

import json
import threading
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..common.state import Encoded, StateFile
from .report import Evidence, LoadReport, Phase

FORMAT_VERSION = 1
KEPT_LOADS = 200
_KEPT_CHARACTERS = 1000  # Of an error or a note, which may quote anything.

Reports = list[LoadReport]


class History:
    """The file of past loads. It is saved on a thread of its own, so that no switch waits for a slow drive."""

    def __init__(self, folder: Path) -> None:
        self.file: StateFile[Reports] = StateFile(folder / "history.json", FORMAT_VERSION, _parse, [])
        self._texts: dict[int, tuple[LoadReport, str]] = {}  # By id, which holding the report keeps its own.
        self._lock = threading.Lock()
        self._unsaved: list[LoadReport] = []
        self._is_saving = False

    def save(self, report: LoadReport) -> None:
        """A report with the same start replaces the earlier one."""
        with self._lock:
            self._unsaved.append(report)
            if not self._is_saving:
                threading.Thread(target=self._save_all, name="warmload-history", daemon=False).start()
                self._is_saving = True

    def _save_all(self) -> None:
        while reports := self._take_unsaved():
            self.file.update(lambda earlier: self._encode(merged(earlier, reports)))

    # Parsing and encoding every report anew would keep the interpreter's lock from the image that follows a switch.
    def _encode(self, reports: Sequence[LoadReport]) -> Encoded[Reports]:
        self._texts = {id(each): self._texts.get(id(each)) or (each, json.dumps(_stored(each))) for each in reports}
        return Encoded(f"[{', '.join(self._texts[id(each)][1] for each in reports)}]", list(reports))

    def _take_unsaved(self) -> list[LoadReport]:
        with self._lock:
            reports, self._unsaved = self._unsaved, []
            self._is_saving = bool(reports)
            return reports


def merged(earlier: Sequence[LoadReport], later: Iterable[LoadReport]) -> tuple[LoadReport, ...]:
    """Adds later reports to a list that has the newest first. One that repeats another replaces it."""
    reports = list(earlier)
    for report in later:
        same = next((index for index, other in enumerate(reports) if _key(other) == _key(report)), None)
        # A host without a model retries its bad checkpoint on every request.
        if same is None and report.error and reports and _failure(reports[0]) == _failure(report):
            same = 0
        if same is None:
            reports.insert(0, report)
        else:
            reports[same] = report
    return tuple(reports[:KEPT_LOADS])


def hit_rate(reports: Sequence[LoadReport]) -> tuple[int, int]:
    """The loads from RAM, and all that succeeded."""
    sources = [report.source for report in reports if not report.error]
    return sources.count("ram"), len(sources)


def _key(report: LoadReport) -> tuple[float, str, float]:
    return report.started_at, report.checkpoint, report.phases[0].seconds if report.phases else 0


def _failure(report: LoadReport) -> tuple[str, str]:
    return report.checkpoint, (report.error or "")[:_KEPT_CHARACTERS]


def _stored(report: LoadReport) -> dict[str, Any]:
    def phase(each: Phase) -> dict[str, Any]:
        return vars(each) | {"parts": list(map(phase, each.parts))}

    return vars(report) | {
        "phases": list(map(phase, report.phases)),
        "evidence": asdict(report.evidence),
        "error": report.error and report.error[:_KEPT_CHARACTERS],
        "missing": list(report.missing),
        "notes": [note[:_KEPT_CHARACTERS] for note in report.notes],
    }


def _parse(stored: Any) -> Reports:
    if not isinstance(stored, list):
        raise TypeError("The history is not a list.")
    return [_report(**each) for each in stored]


def _report(phases: Any, evidence: Any, notes: Any, missing: Any, error: Any, **plain: Any) -> LoadReport:
    return LoadReport(
        phases=tuple(_phase(**each) for each in phases),
        evidence=Evidence(**_checked(Evidence, evidence)),
        notes=tuple(map(str, notes)),
        missing=tuple(map(str, missing)),
        error=None if error is None else str(error),
        **_checked(LoadReport, plain),
    )


def _phase(parts: Any, **plain: Any) -> Phase:
    return Phase(parts=tuple(_phase(**each) for each in parts), **_checked(Phase, plain))


def _checked(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    for name, value in values.items():
        is_text = kind.__annotations__[name] is str
        if not (isinstance(value, str) if is_text else 0 <= value < 1e15):
            raise ValueError(f"{name} cannot be {value!r}.")
    return values
