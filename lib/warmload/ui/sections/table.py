"""The table of one role's files, one page at a time."""

from collections.abc import Sequence

from ...common.units import format_bytes, format_seconds
from ...formats.contents import UNKNOWN
from ...manager.roles import CHECKPOINT, TITLES
from ...manager.rows import ACTIVE, COLD, QUEUED, READING, STAGED, STAGING, ModuleRow, Row
from .markup import badge, button, moment, quiet, text

ROWS_A_PAGE = 15
_COLUMNS = {
    "state": "State",
    "size": "Size",
    "architecture": "Architecture",
    "precision": "Precision",
}
_NOTABLE_SHARE = 0.05
_BACKGROUND = {READING: "reading…", QUEUED: "queued", STAGING: "being staged…"}


def render_roles(others: Sequence[str], chosen: str) -> str:
    """`others` are those for which the host has folders."""
    roles = [CHECKPOINT, *others] if others else []
    return "".join(button(f"{_capital(TITLES[role])}s", "role", role, is_pressed=role == chosen) for role in roles)


def render_table(rows: Sequence[Row], role: str, order: str, *, descending: bool, if_empty: str) -> str:
    if not rows:
        return quiet(if_empty)

    def heading(column: str, title: str) -> str:
        direction = ("descending" if descending else "ascending") if column == order else "none"
        return f'<th scope="col" aria-sort="{direction}">{button(title, "sort", column)}</th>'

    columns = {"name": _capital(TITLES[role]), **_COLUMNS} | ({"last_load": "Last load"} if role == CHECKPOINT else {})
    headings = "".join(heading(column, title) for column, title in columns.items())
    return (
        f'<table aria-label="{columns["name"]}s"><thead><tr>{headings}<th scope="col">Actions</th></tr></thead>'
        f"<tbody>{''.join(_row(row, role) for row in rows)}</tbody></table>"
    )


def render_pager(page: int, found: int, role: str) -> str:
    first, last = page * ROWS_A_PAGE + 1, min(found, (page + 1) * ROWS_A_PAGE)
    if found <= ROWS_A_PAGE:
        return f'<span class="warmload-quiet">{found} {TITLES[role]}{"s" * (found != 1)}</span>'
    return (
        f'<span class="warmload-quiet">{first} to {last} of {found}</span>'
        + button("Previous", "turn", -1, off=not page)
        + button("Next", "turn", 1, off=last == found)
    )


def _capital(title: str) -> str:
    return title[0].upper() + title[1:]


def _row(row: Row, role: str) -> str:
    trouble = row.problem or row.warning
    name = f'<span class="warmload-name">{text(row.name)}</span>'
    name += f'<small class="warmload-problem">{text(trouble)}</small>' if trouble else ""
    name += "".join(map(_module, row.modules))
    cells = [
        _state(row),
        _size(row),
        text(row.architecture),
        text(row.precision),
        *([_last_load(row)] if role == CHECKPOINT else []),
        _actions(row, role),
    ]
    return f'<tr><th scope="row">{name}</th>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'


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


def _state(row: Row) -> str:
    state = "incomplete" if row.incomplete else row.state
    remarks = [
        "selected" if row.selected and row.state != ACTIVE else "",
        _BACKGROUND.get(row.background or "", ""),
        f"{format_bytes(row.ram_bytes)} in RAM" if row.state in (COLD, STAGED) and row.ram_bytes else "",
        _in_page_cache(row),
        "staged" if row.staged and row.state != STAGED else "",
    ]
    badges = badge(state, state.capitalize()) + badge("pinned", "Pinned") * row.pinned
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


def _actions(row: Row, role: str) -> str:
    def action(name: str, *, off: bool, key: str = "") -> str:
        return button(name.capitalize(), name, row.name, label=f"{name.capitalize()} {row.name}", key=key, off=off)

    is_bad, is_being_read = bool(row.problem), row.background in (READING, QUEUED)
    return (
        action("switch", off=is_bad or (row.selected and row.state == ACTIVE)) * (role == CHECKPOINT)
        + action("preload", off=is_bad or row.cached or is_being_read)
        + (action("unpin", off=False, key="pin") if row.pinned else action("pin", off=is_bad))
        + action("evict", off=row.pinned or not (row.evictable_bytes or is_being_read))
        + (action(row.conversion, off=False) if row.conversion else "")
    )
