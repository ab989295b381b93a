"""The table of one role's files, one page at a time."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...common.units import format_bytes, format_seconds
from ...formats.contents import UNKNOWN
from ...manager.roles import CHECKPOINT, TITLES
from ...manager.rows import ACTIVE, COLD, QUEUED, READING, STAGED, STAGING, ModuleRow, Row
from .markup import badge, button, file_name, moment, quiet, text

ROWS_A_PAGE = 15
_COLUMNS = {
    "state": "State",
    "size": "Size",
    "architecture": "Architecture",
    "precision": "Precision",
}
_NOTABLE_SHARE = 0.05
_BACKGROUND = {READING: "reading…", QUEUED: "queued", STAGING: "being staged…"}


@dataclass(frozen=True)
class Page:
    """What the table shows."""

    role: str
    rows: Sequence[Row]
    orphans: Sequence[str]  # Pins whose file has gone.
    switches: Mapping[str, str]  # By name, how far its switch has come.
    why_no_switch: str | None


def render_roles(others: Sequence[str], chosen: str) -> str:
    """`others` are those for which the host has folders."""
    roles = [CHECKPOINT, *others] if others else []
    return "".join(button(f"{_capital(TITLES[role])}s", "role", role, is_pressed=role == chosen) for role in roles)


def render_table(page: Page, order: str, *, descending: bool, if_empty: str) -> str:
    role = page.role
    if not (page.rows or page.orphans):
        return quiet(if_empty)

    def heading(column: str, title: str) -> str:
        direction = ("descending" if descending else "ascending") if column == order else "none"
        return f'<th scope="col" aria-sort="{direction}">{button(title, "sort", column)}</th>'

    columns = {"name": _capital(TITLES[role]), **_COLUMNS} | ({"last_load": "Last load"} if role == CHECKPOINT else {})
    headings = "".join(heading(column, title) for column, title in columns.items())
    rows = [*(_orphan(name, role, len(columns) - 2) for name in page.orphans), *(_row(row, page) for row in page.rows)]
    return (
        f'<table aria-label="{columns["name"]}s"><thead><tr>{headings}<th scope="col">Actions</th></tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table>"
    )


def render_pager(page: int, found: int, role: str) -> str:
    first, last = page * ROWS_A_PAGE + 1, min(found, (page + 1) * ROWS_A_PAGE)
    if found <= ROWS_A_PAGE:
        return f'<span class="warmload-quiet">{found} {TITLES[role]}{"s" * (found != 1)}</span>'
    return (
        f'<span class="warmload-quiet">{first} to {last} of {found}</span>'
        + button("Previous", "turn", -1, why_off=None if page else "This is the first page.")
        + button("Next", "turn", 1, why_off="This is the last page." if last == found else None)
    )


def _capital(title: str) -> str:
    return title[0].upper() + title[1:]


def _tr(name: str, heading: str, cells: str) -> str:
    return f'<tr data-key="{text(json.dumps(name))}"><th scope="row" tabindex="-1">{heading}</th>{cells}</tr>'


def _orphan(name: str, role: str, empty_cells: int) -> str:
    heading = f'{file_name(name)}<small class="warmload-problem">Its file has gone. The pin waits for it.</small>'
    cells = [badge("missing", "Missing") + badge("pinned", "Pinned"), *[""] * empty_cells, _action("unpin", name, role)]
    return _tr(name, heading, "".join(f"<td>{cell}</td>" for cell in cells))


def _row(row: Row, page: Page) -> str:
    trouble, name = row.problem or row.warning, file_name(row.name)
    name += f'<small class="warmload-problem">{text(trouble)}</small>' if trouble else ""
    name += "".join(map(_module, row.modules))
    cells = [
        _state(row, page.switches.get(row.name)),
        _size(row),
        text(row.architecture),
        text(row.precision),
        *([_last_load(row)] if page.role == CHECKPOINT else []),
        _actions(row, page),
    ]
    return _tr(row.name, name, "".join(f"<td>{cell}</td>" for cell in cells))


def _module(module: ModuleRow) -> str:
    role = "" if module.role == UNKNOWN else module.role
    facts = filter(None, (role, module.architecture, module.precision, format_bytes(module.size)))
    return (
        f'<small class="warmload-module">{badge(module.state, module.state.capitalize())}<span>'
        f'<span class="warmload-name">{text(module.name)}</span> '
        f'<span class="warmload-quiet">{text(", ".join(facts))}</span></span></small>'
    )


def _size(row: Row) -> str:
    remark = "in all" if row.modules else f"in {row.shards} shards" if row.shards > 1 else ""
    return format_bytes(row.total_size) + f' <span class="warmload-quiet">{remark}</span>' * bool(remark)


def _state(row: Row, switch: str | None) -> str:
    state = "incomplete" if row.incomplete and row.state != ACTIVE else row.state
    remarks = [
        "selected" if row.selected and row.state != ACTIVE else "",
        _BACKGROUND.get(row.background or "", ""),
        f"{format_bytes(row.ram_bytes)} in RAM" if row.state in (COLD, STAGED) and row.ram_bytes else "",
        _in_page_cache(row),
        "staged" if row.staged and row.state != STAGED else "",
    ]
    badges = (badge("switching", switch) if switch else badge(state, state.capitalize())) + badge(
        "pinned", "Pinned"
    ) * row.pinned
    return f'{badges}<span class="warmload-quiet">{", ".join(filter(None, remarks))}</span>'


def _in_page_cache(row: Row) -> str:
    if row.state not in (COLD, STAGED) or row.page_cache_bytes < row.total_size * _NOTABLE_SHARE:
        return ""
    return (
        f"{'' if row.page_cache_is_measured else 'probably '}{format_bytes(row.page_cache_bytes)} in the system's cache"
    )


def _last_load(row: Row) -> str:
    if row.last_load_at is None:
        return ""
    outcome = "failed" if row.last_load_seconds is None else format_seconds(row.last_load_seconds)
    return f'{outcome} <span class="warmload-quiet">{moment(row.last_load_at)}</span>'


def _action(action: str, name: str, role: str, *reasons: str | None) -> str:
    """The first of the reasons turns it off."""
    words, why_off = action.capitalize(), next(filter(None, reasons), None)
    subject, key = {"name": name, "role": role}, action.removeprefix("un")
    return button(words, action, subject, label=f"{words} {name}", key=key, why_off=why_off)


def _actions(row: Row, page: Page) -> str:
    def action(name: str, *reasons: str | None) -> str:
        return _action(name, row.name, page.role, *reasons)

    is_being_read = row.background in (READING, QUEUED)
    is_loaded = row.selected and row.state == ACTIVE and not page.switches
    nothing_to_free = "Other models need what it has in RAM." if row.ram_bytes else "It has no copy in RAM."
    return "".join(
        [
            action("switch", row.problem, page.why_no_switch, "It is loaded." * is_loaded) * (page.role == CHECKPOINT),
            action("preload", row.problem, "It is in RAM." * row.cached, "It is being read." * is_being_read),
            action("unpin") if row.pinned else action("pin", row.problem),
            action(
                "evict",
                "It is pinned. Unpin it first." * row.pinned,
                nothing_to_free * (not (row.evictable_bytes or is_being_read)),
            ),
            action(row.conversion) if row.conversion else "",
        ]
    )
