"""One answer to the page's poll: the sections that it shows, and what its dropdown needs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..loader.scheduler import Priority
from ..manager.manager import Manager
from ..manager.roles import CHECKPOINT, TITLES, parse_role
from ..manager.rows import ORDERS, Row, arranged
from ..manager.settings import SELECTION
from ..timing.history import KEPT_LOADS
from ..timing.job_log import worth_listing
from .sections.check import render_check
from .sections.jobs import render_jobs
from .sections.loads import LOADS_A_PAGE, render_history
from .sections.markup import notice, with_unbroken_figures
from .sections.progress import render_alerts, render_running
from .sections.resources import render_conversion, render_folders, render_gauge, render_loaded
from .sections.table import ROWS_A_PAGE, Page, render_pager, render_roles, render_table
from .sections.wait import render_wait

_LISTED_JOBS = 8


@dataclass(frozen=True)
class Query:
    """What the page asks for in one poll."""

    is_shown: bool  # On the other tabs, only progress, alerts and the dropdown matter.
    role: str
    search: str
    order: str
    descending: bool
    page: int
    loads: int
    seen: frozenset[str]  # The digests of the sections that the page has.

    @classmethod
    def parse(cls, values: Mapping[str, str]) -> "Query":
        """Raises ValueError."""
        if (order := values.get("order", "name")) not in ORDERS:
            raise ValueError(f"The order must be one of {', '.join(ORDERS)}.")
        page, more = values.get("page", "0"), values.get("more", "0")
        if not (page.isdecimal() and more.isdecimal()):
            raise ValueError("A page must be a whole number.")
        return cls(
            is_shown=values.get("shown", "true") == "true",
            role=parse_role(values.get("role")),
            search=values.get("search", ""),
            order=order,
            descending=values.get("descending") == "true",
            page=int(page),
            loads=min(KEPT_LOADS, LOADS_A_PAGE * (1 + int(more))),
            seen=frozenset(values.get("seen", "").split(",")),
        )


def view(manager: Manager, query: Query) -> dict[str, Any]:
    log, page = manager.service.log, query.page
    sections = {"running": _running(manager, query), "alerts": render_alerts(log.alerts)}
    if query.is_shown:
        jobs = manager.service.jobs.reports
        listed_jobs = worth_listing(jobs)[:_LISTED_JOBS]
        rows, page, found = _page_of_rows(manager, query)
        sections |= {
            "notices": "".join(map(notice, manager.notices())),
            "wait": render_wait(manager),
            "loaded": render_loaded(manager.running()),
            "gauge": render_gauge(manager),
            "roles": render_roles([role for role in manager.libraries if manager.host.folders_of(role)], query.role),
            "table": _table(manager, rows, query, is_first_page=not page),
            "conversion": render_conversion(manager.optimiser),
            "pager": render_pager(page, found, query.role),
            "jobs": render_jobs(list(map(manager.advisor.on_job, listed_jobs))),
            "history": render_history(log.reports, query.loads, manager.advisor.on_load),
            "folders": render_folders(manager),
            "check": render_check(manager.checkup),
        }
    digests = {name: _digest(name + html) for name, html in sections.items()}
    changed = {name: html for name, html in sections.items() if digests[name] not in query.seen}
    return {
        "sections": {name: [digests[name], with_unbroken_figures(html)] for name, html in changed.items()},
        "page": page,
        "dropdown": _dropdown(manager),
        "settings": manager.host.settings(),
    }


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):x}"


def _running(manager: Manager, query: Query) -> str:
    recorder, job = manager.service.log.running, manager.service.prefetcher.running
    if recorder is not None:
        return render_running(recorder, then=manager.switcher.waiting)
    if (recorder := manager.optimiser.running) is not None and query.is_shown:
        return render_running(recorder, "Writing")
    if job is None or not (query.is_shown or job.priority is Priority.SELECTED):
        return ""
    is_waiting = manager.service.scheduler.is_busy and job.priority is not Priority.ADD_ON_NOW
    return render_running(job.recorder, "Reading ahead", is_waiting=is_waiting)


def _page_of_rows(manager: Manager, query: Query) -> tuple[list[Row], int, int]:
    """Also the page's number, and the count of all that were found. Thousands of rows are made only to be compared."""
    library = manager.library(query.role)
    is_plain = query.order == "name" and not query.search.strip()
    models = list(library.catalog.models.values())[:: -1 if query.descending and is_plain else 1]
    found = [] if is_plain else arranged(library.rows(models), query.search, query.order, descending=query.descending)
    count = len(models if is_plain else found)
    page = min(query.page, max(0, count - 1) // ROWS_A_PAGE)
    shown = slice(page * ROWS_A_PAGE, (page + 1) * ROWS_A_PAGE)
    return library.rows(models[shown]) if is_plain else found[shown], page, count


def _table(manager: Manager, rows: list[Row], query: Query, *, is_first_page: bool) -> str:
    library, title = manager.library(query.role), TITLES[query.role]
    catalog = library.catalog
    models, where = catalog.models, "The folders below" if query.role == CHECKPOINT else "The web UI's folders"
    catalog.examine_soon(models[row.name] for row in rows if row.name in models)
    if_empty = f"No {title} matches the search." if models else f"{where} hold no {title}s."
    if not catalog.is_scanned:
        if_empty = "The folders are being read."
    words = query.search.casefold().split()
    pins = library.pins.names if is_first_page and catalog.is_scanned else ()
    orphans = [
        name
        for name in pins
        if name not in models and all(w in f"{name} pinned missing problem".casefold() for w in words)
    ]
    switches = _switches(manager) if query.role == CHECKPOINT else {}
    page = Page(query.role, rows, orphans, switches, manager.host.why_frozen(SELECTION))
    return render_table(page, query.order, descending=query.descending, if_empty=if_empty)


def _switches(manager: Manager) -> dict[str, str]:
    switcher, recorder = manager.switcher, manager.service.log.running
    stages = {switcher.waiting: "Next", switcher.current: "Next", recorder.checkpoint if recorder else None: "Loading"}
    return {name: stage for name, stage in stages.items() if name is not None}


def _dropdown(manager: Manager) -> dict[str, Any]:
    host, running = manager.host, manager.running()
    marks = dict.fromkeys(manager.warm_names(), "warm")
    for name in manager.pins.names:
        marks[name] = "warm, pinned" if name in marks else "pinned"
    return {
        "id": host.dropdown_id,
        "version": _digest("\n".join(host.choices())),
        "chosen": host.chosen(),
        "marks": marks,
        "remark": running.remark if running and host.selected_path() == host.active_path() else "",
    }
