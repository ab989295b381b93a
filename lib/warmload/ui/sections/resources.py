"""The running model, the gauge of RAM, the folders, and the file that is being written."""

from ...common.units import format_bytes
from ...manager.manager import Manager
from ...manager.optimiser import Optimiser
from ...manager.running import Running
from ...manager.settings import RAM_BUDGET
from ...store.ram import Holding
from ...transfer.devices import known_upload_methods
from .markup import badge, button, file_name, notice, quiet, text

_COLOURS = 6
_SHOWN_PROBLEMS = 5


def render_loaded(running: Running | None) -> str:
    if running is None:
        return quiet("No model is loaded.")
    remark = f"<b>{text(running.remark)}</b>" * bool(running.remark)
    return f'<p class="warmload-key">{badge("active", "Loaded")}{file_name(running.name)}{remark}</p>'


def render_gauge(manager: Manager) -> str:
    cache = manager.service.store
    holdings = sorted(cache.holdings(), key=lambda holding: holding.file.path)
    held = sum(holding.nbytes for holding in holdings)
    scale = max(1, held, cache.budget_bytes)
    segments, key = [], []
    for index, holding in enumerate(holdings):
        colour = f"warmload-colour-{index % _COLOURS}"
        words = text(_describe(holding, is_pinned=holding.file.path in cache.pinned))
        segments.append(f'<i class="{colour}" style="width:{100 * holding.nbytes / scale:.2f}%" title="{words}"></i>')
        key.append(f'<span><i class="{colour}"></i>{words}</span>')
    total = f"{format_bytes(held)} of {format_bytes(cache.budget_bytes)}" if held else "Nothing is warm"
    budget = f"The budget is {format_bytes(cache.budget_bytes)}. {manager.service.store.budget_reason}"
    host = manager.host
    change = button(
        "Change the budget", "budget", host.settings()[RAM_BUDGET], key="budget", why_off=host.why_frozen(RAM_BUDGET)
    )
    uploads = (
        f"{device}: {method.explanation}."
        for device, method in known_upload_methods().items()
        if not method.failed_check
    )
    return (
        f'<div class="warmload-gauge" role="img" aria-label="{total}">{"".join(segments)}</div>'
        f'<p class="warmload-key"><b>{total}</b>{"".join(key)}</p>'
        f'<div class="warmload-bar">{change}{quiet(" ".join([budget, *uploads]))}</div>'
    )


def render_folders(manager: Manager) -> str:
    blocks = []
    for index, folder in enumerate(manager.catalog.folders()):
        where = f" on {folder.storage}" if folder.storage else ""
        lines = [quiet(f"{folder.models} checkpoint{'s' * (folder.models != 1)}{where}; {folder.method}.")]
        problems = list(folder.problems.items())[:_SHOWN_PROBLEMS]
        lines += [notice(f"{subfolder}: {problem}" if subfolder else problem) for subfolder, problem in problems]
        if (speed := manager.disk_speeds.get(folder.path)) is not None:
            lines.append(f'<p class="warmload-speed">{text(str(speed))}</p>')
        test = button(
            "Test this disk", "test", index, why_off=None if folder.models else "The test needs a model to read."
        )
        name = f'<p><b class="warmload-name">{text(str(folder.path))}</b></p>'
        blocks.append(f'<div class="warmload-folder"><div>{name}{"".join(lines)}</div>{test}</div>')
    return "".join(blocks) + _staging(manager)


def _staging(manager: Manager) -> str:
    staging, why_off = manager.service.staging, manager.stager.why_frozen
    buttons = button("Change staging" if staging else "Set up staging", "stage", why_off=why_off)
    if staging is None:
        words = quiet("Staging is off. It keeps copies of a slow drive's models on a fast one.")
    else:
        words = f"<p><b>{file_name(str(staging.folder.path))}</b></p>{quiet(f'Staging: {staging.describe()}.')}"
        buttons += button("Stop staging", "unstage", str(staging.folder.path), why_off=why_off)
    return f'<div class="warmload-folder" data-key="staging"><div>{words}</div>{buttons}</div>'


def render_conversion(optimiser: Optimiser) -> str:
    if (recorder := optimiser.running) is not None:
        words = f"Writing {recorder.checkpoint}."
        return f'<div class="warmload-bar">{quiet(words)}{button("Cancel writing", "cancel")}</div>'
    words, went_well = optimiser.outcome or ("", True)
    return words and (quiet(words) if went_well else notice(words))


def _describe(holding: Holding, *, is_pinned: bool) -> str:
    size = format_bytes(holding.nbytes)
    if holding.nbytes < holding.whole_bytes:
        size += f" of {format_bytes(holding.whole_bytes)}"
    return f"{holding.file.path.name} ({size}{', being read' * holding.is_filling}{', pinned' * is_pinned})"
