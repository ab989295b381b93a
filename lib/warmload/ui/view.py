"""One answer to the page's poll: the sections that it shows, and what its dropdown needs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..loader.scheduler import Priority
from ..manager.manager import Manager
from ..manager.rows import ORDERS, Row, arranged
from ..timing.history import KEPT_LOADS
from .sections.loads import LOADS_A_PAGE, render_history, render_latest, render_running
from .sections.markup import button, notice
from .sections.resources import render_conversion, render_folders, render_gauge
from .sections.table import ROWS_A_PAGE, render_pager, render_table


@dataclass(frozen=True)
class Query:
    """What the page asks for in one poll."""

    is_shown: bool  # On the other tabs, only progress and the dropdown matter.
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
        reports, rows = manager.service.log.reports, manager.rows()
        found = arranged(rows, query.search, query.order, descending=query.descending)
        page = min(page, max(0, len(found) - 1) // ROWS_A_PAGE)
        sections |= {
            "notices": "".join(map(notice, manager.notices())),
            "latest": render_latest(reports),
            "gauge": render_gauge(manager),
            "table": _table(manager, found[page * ROWS_A_PAGE :][:ROWS_A_PAGE], query),
            "conversion": render_conversion(manager.optimiser),
            "cancel": button("Cancel writing", "cancel") if manager.optimiser.running else "",
            "pager": render_pager(page, len(found)),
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
    return render_running(job.recorder, "Reading ahead", is_waiting=manager.service.scheduler.is_busy)


def _table(manager: Manager, rows: list[Row], query: Query) -> str:
    catalog = manager.catalog
    models = catalog.models
    catalog.examine_soon(models[row.name] for row in rows if row.name in models)
    if_empty = "No checkpoint matches the search." if models else "The folders below hold no checkpoints."
    if not catalog.is_scanned:
        if_empty = "The folders are being read."
    return render_table(rows, query.order, descending=query.descending, if_empty=if_empty)


def _marks(manager: Manager) -> dict[str, str]:
    """By name, for the dropdown."""
    marks = dict.fromkeys(manager.warm_names(), "warm")
    for name in manager.pins.names:
        marks[name] = "warm, pinned" if name in marks else "pinned"
    return marks
