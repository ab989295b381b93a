"""Each checkpoint as the table and the route show it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..formats.weight_file import format_for
from .catalog.catalog import Model
from .host import Host
from .modules import Module
from .optimiser import conversion_for
from .residency import FileState, Residency
from .running import Fate, Running
from .service import Service
from .warming import Warming

COLD, STAGED, WARM, ACTIVE = "cold", "staged", "warm", "active"
READING, QUEUED, STAGING = "reading", "queued", "staging"
NEEDS_ONE_FILE = "This web UI needs a checkpoint in one file. Merge the shards to use it."
_REPLACED = "The loaded model is from an earlier file of this name. Switch loads this one."


@dataclass
class ModuleRow:
    """A text encoder or VAE in the row of a checkpoint that was last used with it."""

    name: str
    state: str  # ACTIVE while the running model holds it for the next switch.
    size: int
    role: str
    architecture: str
    precision: str
    cached: bool
    ram_bytes: int
    shards: int


@dataclass(kw_only=True)
class Row:
    """One file in the table, and in `GET models`. The defaults are those of an add-on."""

    name: str
    state: str
    pinned: bool
    size: int
    problem: str | None
    incomplete: bool
    architecture: str
    precision: str
    cached: bool  # Tells whether the active model is warm too.
    ram_bytes: int  # Also for a cold model that is kept in part.
    selected: bool = False
    background: str | None  # READING, QUEUED or STAGING.
    last_load_at: float | None = None
    last_load_seconds: float | None = None
    warning: str | None  # Such as the latest load's error. Unlike a problem, it rules nothing out.
    staged: bool  # Also while it is warm or active.
    shards: int
    conversion: str | None = None  # What the table offers: "optimise" or "merge".
    modules: list[ModuleRow] = field(default_factory=list)
    total_size: int  # With its modules.
    evictable_bytes: int  # Of `ram_bytes`. The rest is in modules that other models need.
    page_cache_bytes: int = 0  # Of its files that were read lately, and are not warm.
    page_cache_is_measured: bool = True  # Otherwise that is an estimate.


def rows_of(
    models: Iterable[Model], service: Service, host: Host, warming: Warming, running: Running | None
) -> list[Row]:
    prefetcher, selected = service.prefetcher, host.selected_path()
    active = running.model.path if running and running.model else None
    replaced = running.name if running and running.fate is Fate.REPLACED else None
    pins, residency, users = warming.pins.names, Residency(service, warming.modules), warming.users_of_modules()
    jobs = {job.name: READING if job.has_turn else QUEUED for job in reversed(prefetcher.jobs())}
    staging = service.staging
    copies, being_staged = (staging.versions, staging.being_written) if staging else ({}, [])
    loads = {report.checkpoint: report for report in reversed(service.log.reports)}
    presence = {(file.path, file.version): each for file, each in service.afterwards.page_tier.presence().items()}

    def module_row(module: Module, state: FileState) -> ModuleRow:
        is_staged = copies.get(module.path) == module.file.version
        return ModuleRow(
            name=module.name,
            state=ACTIVE if state.is_held else WARM if state.is_cached else STAGED if is_staged else COLD,
            size=module.file.size,
            role=module.role,
            architecture=module.contents.architecture or "",
            precision=module.precision,
            cached=state.is_cached,
            ram_bytes=state.ram_bytes,
            shards=len(module.file.shards),
        )

    def row(model: Model) -> Row:
        load, facts, found = loads.get(model.name), model.facts, model.found
        modules = warming.modules.of(model.name)
        files = [residency.of_checkpoint(model), *map(residency.of_module, modules)]
        cached = all(file.is_warm for file in files)
        in_ram = [file for file in files if file.ram_bytes]
        shared = warming.needed_by_others(model, users) if in_ram else set()
        staged = copies.get(model.path) == found.version
        versions = [found.version, *(module.file.version for module in modules)]
        second_tier = [
            presence[file.path, version]
            for file, version in zip(files, versions, strict=True)
            if presence and not file.is_warm and (file.path, version) in presence
        ]
        is_recent = load is not None and load.started_at * 1e9 > found.modified_ns
        failure = prefetcher.failures.get(model.path)
        error = failure.text if failure else load.error if load and is_recent else None
        return Row(
            name=model.name,
            state=ACTIVE if model.path == active else WARM if cached else STAGED if staged else COLD,
            pinned=model.name in pins,
            size=found.size,
            problem=model.problem or (NEEDS_ONE_FILE if found.shards and not host.loads_shards else None),
            incomplete=model.is_incomplete,
            architecture=facts.architecture if facts else "",
            precision=facts.precision if facts else "",
            cached=cached,
            ram_bytes=sum(file.ram_bytes for file in in_ram),
            selected=model.path == selected,
            background=jobs.get(model.name, STAGING if model.path in being_staged else None),
            last_load_at=load.started_at if load else None,
            last_load_seconds=load.seconds if load and not load.error else None,
            warning=error
            or _REPLACED * (model.name == replaced)
            or _caveat(model, pinned_files=files if model.name in pins else []),
            staged=staged,
            shards=len(found.shards),
            conversion=conversion_for(model) if found.shards or found.is_in_writable_folder else None,
            modules=list(map(module_row, modules, files[1:])),
            total_size=found.size + sum(module.file.size for module in modules),
            evictable_bytes=sum(file.ram_bytes for file in in_ram if file.path not in shared),
            page_cache_bytes=sum(each.nbytes for each in second_tier),
            page_cache_is_measured=all(each.is_measured for each in second_tier),
        )

    return list(map(row, models))


def _caveat(model: Model, *, pinned_files: list[FileState]) -> str | None:
    if model.namesakes:
        return "Another models folder has a file of the same name, which this one hides. Rename one of them."
    if any(not file.is_warm and not format_for(file.path).is_streamed for file in pinned_files):
        return "Only the web UI can unpack a .ckpt or .pt file, so it stays in RAM from its next load on."
    return None


ORDERS: dict[str, Callable[[Row], Any]] = {
    "name": lambda row: 0,
    "state": lambda row: (row.state != ACTIVE, row.state != WARM, row.state != STAGED, not row.pinned, -row.ram_bytes),
    "size": lambda row: row.total_size,
    "architecture": lambda row: row.architecture,
    "precision": lambda row: row.precision,
    "last_load": lambda row: -(row.last_load_at or 0),
}


def arranged(rows: Iterable[Row], search: str, order: str, *, descending: bool) -> list[Row]:
    """`rows` come in the order of their names. Each word of the search must occur in one of the columns."""
    words = search.casefold().split()
    found = sorted((row for row in rows if not words or _matches(row, words)), key=ORDERS[order])
    return found[::-1] if descending else found


def _matches(row: Row, words: list[str]) -> bool:
    trouble = row.problem or row.warning
    columns = (
        row.name,
        row.state,
        "pinned" * row.pinned,
        row.architecture,
        row.precision,
        *(module.name for module in row.modules),
        trouble and f"problem {trouble}",
    )
    text = " ".join(filter(None, columns)).casefold()
    return all(word in text for word in words)
