"""The host's options: our section of the Settings tab, and the selected checkpoint."""

from collections.abc import Callable
from typing import Any

from modules import sd_models, shared

from ...manager.staging_options import DEFAULT_LIMIT_GB
from ...store.budget import AUTOMATIC

ENABLED = "warmload_enabled"
RAM_BUDGET = "warmload_ram_budget"
READ_AHEAD = "warmload_read_ahead"
STAGING_FOLDER = "warmload_staging_folder"
STAGING_LIMIT = "warmload_staging_limit"


def register(on_change: Callable[[], None]) -> None:
    section = ("warmload", "Warmload")
    enabled = shared.OptionInfo(True, "Load checkpoints with Warmload", section=section, onchange=on_change)
    budget = shared.OptionInfo(AUTOMATIC, "RAM for warm checkpoints, in GB", section=section, onchange=on_change)
    shared.opts.add_option(ENABLED, enabled.info("off: the web UI's own loader takes over at once"))
    shared.opts.add_option(RAM_BUDGET, budget.info(f"a number, or {AUTOMATIC}; 0 keeps nothing"))
    ahead = shared.OptionInfo(True, "Read likely checkpoints ahead", section=section, onchange=on_change)
    shared.opts.add_option(READ_AHEAD, ahead.info("off: a file is read only for a load, Preload or Pin"))
    folder = shared.OptionInfo("", "Staging folder on a fast drive", section=section, onchange=on_change)
    folder.component_args = getattr(shared, "hide_dirs", None)  # As for the host's own folders.
    limit = shared.OptionInfo(str(DEFAULT_LIMIT_GB), "Staging limit, in GB", section=section, onchange=on_change)
    shared.opts.add_option(STAGING_FOLDER, folder.info("checkpoints from slow drives are copied there; empty: off"))
    shared.opts.add_option(STAGING_LIMIT, limit.info("the least recently used copies make room"))


# The first load may begin before the options are registered, hence `opts.data`.
def is_enabled() -> bool:
    onnx = shared.opts.data.get("onnx_enable", False)  # The AMD fork then loads no torch model.
    return bool(shared.opts.data.get(ENABLED, True)) and not onnx


def ram_budget() -> object:
    return shared.opts.data.get(RAM_BUDGET, AUTOMATIC)


def reads_ahead() -> bool:
    return bool(shared.opts.data.get(READ_AHEAD, True))


def staging() -> tuple[object, object]:
    return shared.opts.data.get(STAGING_FOLDER, ""), shared.opts.data.get(STAGING_LIMIT, DEFAULT_LIMIT_GB)


def selection() -> Any:
    return sd_models.checkpoint_aliases.get(shared.opts.data.get("sd_model_checkpoint"))


def reselect(previous: Any, instead_of: Any) -> None:
    is_selected = (selected := selection()) is not None and selected.filename == instead_of.filename
    if previous is not None and is_selected and not sd_models.SkipWritingToConfig.skip:
        # Its title may have a hash that the list has since forgotten, and the host would then take any model.
        shared.opts.data["sd_model_checkpoint"] = sd_models.checkpoint_aliases.get(previous.name, previous).title
