"""One answer to the page's poll: the sections that it shows, and what its dropdown needs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..loader.scheduler import Priority
from ..manager.manager import Manager
from ..manager.roles import CHECKPOINT, TITLES, parse_role
from ..manager.rows import ORDERS, Row, arranged
from ..timing.history import KEPT_LOADS
from .sections.jobs import render_earlier_jobs, render_job
from .sections.loads import LOADS_A_PAGE, render_history, render_latest, render_running
from .sections.markup import button, notice
from .sections.resources import render_conversion, render_folders, render_gauge
from .sections.table import ROWS_A_PAGE, render_pager, render_roles, render_table


@dataclass(frozen=True)
class Query:
    """What the page asks for in one poll."""

    is_shown: bool  # On the other tabs, only progress and the dropdown matter.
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
    sections, page = {"running": _running(manager, query)}, query.page
    if query.is_shown:
        reports, jobs = manager.service.log.reports, manager.service.jobs.reports
        rows, page, found = _page_of_rows(manager, query)
        sections |= {
            "notices": "".join(map(notice, manager.notices())),
            "job": render_job(jobs),
            "latest": render_latest(reports),
            "gauge": render_gauge(manager),
            "roles": render_roles([role for role in manager.libraries if manager.host.folders_of(role)], query.role),
            "table": _table(manager, rows, query),
            "conversion": render_conversion(manager.optimiser),
            "cancel": button("Cancel writing", "cancel") if manager.optimiser.running else "",
            "pager": render_pager(page, found, query.role),
            "jobs": render_earlier_jobs(jobs),
            "history": render_history(reports, query.loads),
            "folders": render_folders(manager),
        }
    digests = {name: f"{zlib.crc32((name + html).encode()):x}" for name, html in sections.items()}
    return {
        "sections": {name: [digests[name], html] for name, html in sections.items() if digests[name] not in query.seen},
        "page": page,
        "marks": _marks(manager),
        "list_version": manager.host.list_version,
    }


def _running(manager: Manager, query: Query) -> str:
    recorder, prefetcher = manager.service.log.running, manager.service.prefetcher
    job = prefetcher.running
    if recorder is not None or job is None or not (query.is_shown or job.priority is Priority.SELECTED):
        return render_running(recorder)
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


def _table(manager: Manager, rows: list[Row], query: Query) -> str:
    catalog, title = manager.library(query.role).catalog, TITLES[query.role]
    models, where = catalog.models, "The folders below" if query.role == CHECKPOINT else "The web UI's folders"
    catalog.examine_soon(models[row.name] for row in rows if row.name in models)
    if_empty = f"No {title} matches the search." if models else f"{where} hold no {title}s."
    if not catalog.is_scanned:
        if_empty = "The folders are being read."
    return render_table(rows, query.role, query.order, descending=query.descending, if_empty=if_empty)


def _marks(manager: Manager) -> dict[str, str]:
    """By name, for the dropdown."""
    marks = dict.fromkeys(manager.warm_names(), "warm")
    for name in manager.pins.names:
        marks[name] = "warm, pinned" if name in marks else "pinned"
    return marks
