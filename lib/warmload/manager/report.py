"""A bug report in Markdown: hardware, folders and loads, without anything that names a person or a place."""

import getpass
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..check.findings import Findings
from ..common.console import printable
from ..common.units import format_bytes, format_seconds, format_speed
from ..system.memory import measure_memory
from ..timing.history import hit_rate
from ..timing.job_log import worth_listing
from ..timing.report import ORIGINS, LoadReport
from ..timing.timeline import JobReport
from ..timing.verdicts import Verdict, verdicts_on
from ..transfer.devices import known_upload_methods
from ..transfer.threads import CORES
from .errors import RefusedError
from .manager import Manager
from .roles import TITLES

REPORTED_LOADS = 8
REPORTED_JOBS = 3
TIME_COLUMNS = ("Load", "Size", "Time", "Speed")

_FOREIGN_ERROR = re.compile(r"\b(\w*(?:Error|Exception|Interrupt|Exit)): .*", re.DOTALL)  # It may quote a prompt.
_PATH_OR_URL = re.compile(r"""(?:\b\w+://|\b[A-Za-z]:[\\/]|\\\\|(?<![\w.>])[~.]*/)(?:[^"']|'(?=\w))*""")
_TOKEN = re.compile(r"\b(?:hf_|sk-)[\w-]{8,}")
_MARKDOWN = re.compile(r"([\\`*_\[\]<>|&@#~])")
_COMMON_USERS = {"user", "admin", "root"}  # They name nobody, and are ordinary words.


def machine_facts() -> dict[str, str]:
    memory = measure_memory()
    facts = {
        "Warmload": __version__,
        "System": f"{platform.system()} {platform.release()}, {platform.machine()}, {CORES} cores",
        "Python": f"{platform.python_version()}, torch {torch.__version__}",
        "RAM": f"{format_bytes(memory.total)}, with {memory.availability}",
    }
    for device, method in known_upload_methods().items():
        gpu = ""
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            gpu = f"{properties.name}, {format_bytes(properties.total_memory)}; "
        facts[str(device)] = gpu + method.explanation
    return facts


def report_of(manager: Manager) -> str:
    return _report_with(manager, _facts_of(manager), _findings_of(manager))


def check_of(manager: Manager) -> dict[str, Any]:
    if (findings := _findings_of(manager)) is None:
        raise RefusedError("No check has ended yet. Press Check this machine.")
    return as_json(facts := _facts_of(manager), findings, _report_with(manager, facts, findings))


def as_json(facts: dict[str, str], findings: Findings, report: str) -> dict[str, Any]:
    return {
        "facts": {name: anonymous(fact) for name, fact in (facts | findings.facts).items()},
        "checks": [asdict(check) | {"detail": anonymous(check.detail)} for check in findings.checks],
        "loads": list(map(asdict, findings.times)),
        "disk": asdict(findings.disk) if findings.disk else None,
        "upload": findings.upload,
        "report": report,
    }


def time_rows(findings: Findings) -> Iterator[tuple[str, ...]]:
    for load in sorted(findings.times, key=lambda load: ("cold", "cached", "warm").index(load.state)):
        figures = format_bytes(load.bytes), format_seconds(load.seconds), format_speed(load.bytes, load.seconds)
        yield f"{load.state.title()}, {load.loader}", *figures


def _report_with(manager: Manager, facts: dict[str, str], findings: Findings | None) -> str:
    service, advisor = manager.service, manager.advisor
    jobs = list(map(advisor.on_job, worth_listing(service.jobs.reports)))
    return markdown(facts, service.log.reports, manager.notices(), jobs, advisor.on_load, findings)


def _findings_of(manager: Manager) -> Findings | None:
    checkup = manager.checkup
    return checkup.latest.findings if checkup.latest and not checkup.is_running else None


def _facts_of(manager: Manager) -> dict[str, str]:
    service, cache = manager.service, manager.service.store
    facts = machine_facts() | {
        "Host": manager.host.title(),
        "Cache": f"{format_bytes(cache.held_bytes)} held",
        "Budget": f"{format_bytes(cache.budget_bytes)}. {service.store.budget_reason}",
        "Staging": service.staging.describe() if service.staging else "off",
        "Pinned models": str(len(manager.pins.names)),
    }
    for number, folder in enumerate(manager.catalog.folders(), 1):
        speed = manager.disk_speeds.get(folder.path)
        sentences = f"{folder.models} models, {folder.method}.", *dict.fromkeys(folder.problems.values())
        facts[f"Folder {number}"] = " ".join([*sentences, str(speed or f"It is on {folder.storage or 'no drive'}.")])
    return facts


def markdown(
    facts: dict[str, str],
    reports: Sequence[LoadReport],
    notices: Iterable[str] = (),
    jobs: Sequence[JobReport] = (),
    judge: Callable[[LoadReport], list[Verdict]] | None = None,
    findings: Findings | None = None,
) -> str:
    facts = facts | (findings.facts if findings else {})
    lines = ["## Warmload report", "", *(f"- **{name}:** {_text(fact)}" for name, fact in facts.items())]
    lines += [f"- **Notice:** {_text(notice)}" for notice in notices]
    if reports:
        hits, loads = hit_rate(reports)
        lines.append(f"- **From RAM:** {hits} of the last {loads} loads")
    if findings:
        lines += ["", *_checks(findings)]
    for job in jobs[:REPORTED_JOBS]:
        lines += ["", *_job(job)]
    for report in reports[:REPORTED_LOADS]:
        lines += ["", *_load(report, judge(report) if judge else verdicts_on(report, reports))]
    return "\n".join(lines) + "\n"


def anonymous(text: str) -> str:
    text = _TOKEN.sub("(token)", _PATH_OR_URL.sub("(path)", _FOREIGN_ERROR.sub(r"\1", printable(text))))
    for user in _user_names():
        text = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "(user)", text, flags=re.IGNORECASE)
    return text


def _user_names() -> set[str]:
    names = set()
    with suppress(OSError, KeyError, ImportError):
        names.add(getpass.getuser())
    with suppress(RuntimeError):
        names.add(Path.home().name)
    return {name for name in names if name and name.lower() not in _COMMON_USERS}


def _checks(findings: Findings) -> Iterator[str]:
    yield from (f"### Check of the machine: {findings.summary}", "")
    yield from _table(("Check", "Outcome", "Detail"), map(astuple, findings.checks), _text)
    if findings.times:
        yield from ("", *_table(TIME_COLUMNS, time_rows(findings), _text))


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]], text: Callable[[str], str]) -> Iterator[str]:
    yield f"| {' | '.join(columns)} |"
    yield "|---" * len(columns) + "|"
    yield from (f"| {' | '.join(map(text, row))} |" for row in rows)


def _job(job: JobReport) -> Iterator[str]:
    yield f"### A job: {'sampling began' if job.has_sampled else 'it ended'} after {format_seconds(job.seconds)}"
    yield ""
    yield from (f"- {_text(str(remark))}" for remark in (*job.problems, *job.verdicts))
    for file in job.files:
        origin = f"from {ORIGINS[file.source]}, {format_bytes(file.bytes_read)} read"
        yield f"- {_text(file.name)} ({TITLES[file.role]}): {origin}, a wait of {format_seconds(file.seconds)}"
    phases = [*(("", each) for each in job.phases), *(("Later: ", each) for each in job.later_waits)]
    rows = ((when + each.name, format_seconds(each.seconds)) for when, each in phases)
    yield from ("", *_table(("Phase", "Time"), rows, _text))


def _load(report: LoadReport, verdicts: Sequence[Verdict]) -> Iterator[str]:
    name = report.checkpoint.rpartition("/")[2]
    folders = {each.rpartition("/")[0] for each in (report.checkpoint, *(verdict.subject for verdict in verdicts))}

    def text(words: str) -> str:
        for folder in sorted(folders - {""}, key=len, reverse=True):  # A linked model has two.
            words = words.replace(f"{folder}/", "").replace(f"{folder}/".replace("/", "\\"), "")
        return _text(words)

    outcome = "failed after" if report.error else f"from {ORIGINS.get(report.source, report.source)} in"
    target = f", {report.precision} on {report.device}" if report.precision else ""
    yield f"### {text(name)}: {outcome} {format_seconds(report.seconds)}{text(target)}"
    yield ""
    yield from (f"- {text(remark)}" for remark in (report.error, *map(str, verdicts), *report.notes) if remark)
    rows = ((each.name, format_seconds(each.seconds), format_speed(each.bytes, each.seconds)) for each in report.phases)
    yield from ("", *_table(("Phase", "Time", "Speed"), rows, text))


def _text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\1", anonymous(text))
