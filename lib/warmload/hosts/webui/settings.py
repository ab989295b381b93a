"""The host's options: our section of the Settings tab, and the selected checkpoint."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from modules import sd_models, shared

from ...manager.errors import RefusedError
from ...manager.settings import DEFAULT_LIMIT_GB, DEFAULTS, RAM_BUDGET, SELECTION, STAGING_FOLDER, STAGING_LIMIT
from ...store.budget import AUTOMATIC

ENABLED = "warmload_enabled"
READ_AHEAD = "warmload_read_ahead"

_HASH_IN_TITLE = re.compile(r" \[[0-9a-f]{8,10}]$")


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


def reads_ahead() -> bool:
    return bool(shared.opts.data.get(READ_AHEAD, True))


def values() -> dict[str, str]:
    stored = {key: shared.opts.data.get(key, default) for key, default in DEFAULTS.items()}
    return {key: "" if value is None else str(value) for key, value in stored.items()}


def why_frozen(key: str) -> str | None:
    """By the rules of the host's own `Options`."""

    def named_by(flag: str) -> list[str]:
        return [name.strip() for name in (flags.get(flag) or "").split(",") if name.strip()]

    flags, section = vars(shared.cmd_opts), getattr(shared.opts.data_labels.get(key), "section", None) or [None]
    applies = {
        "--freeze-settings": flags.get("freeze_settings"),
        "--freeze-settings-in-sections": section[0] in named_by("freeze_settings_in_sections"),
        "--freeze-specific-settings": key in named_by("freeze_specific_settings"),
        "--hide-ui-dir-config": key == STAGING_FOLDER and flags.get("hide_ui_dir_config"),
    }
    flag = next((flag for flag, is_set in applies.items() if is_set), None)
    return flag and f"The web UI was started with {flag}, which does not let this be changed."


def change(new: Mapping[str, str]) -> None:
    if reason := next(filter(None, map(why_frozen, new)), None):
        raise RefusedError(reason)
    before = {key: values()[key] for key in new}
    try:
        for key, value in new.items():
            shared.opts.set(key, value)
        shared.opts.save(shared.config_filename)
    except OSError as error:
        for key, value in before.items():
            shared.opts.set(key, value)
        raise RefusedError(f"The web UI cannot save its settings ({error.strerror}), so they stay.") from None


def selection() -> Any:
    """The hash in the stored title may be that of an earlier file of its name."""
    aliases, title = sd_models.checkpoint_aliases, shared.opts.data.get(SELECTION)
    return aliases.get(title) or aliases.get(_HASH_IN_TITLE.sub("", str(title)))


def reselect(previous: Any, instead_of: Any) -> None:
    is_selected = (selected := selection()) is not None and selected.filename == instead_of.filename
    if previous is not None and is_selected and not sd_models.SkipWritingToConfig.skip:
        # Its title may have a hash that the list has since forgotten, and the host would then take any model.
        shared.opts.data[SELECTION] = sd_models.checkpoint_aliases.get(previous.name, previous).title
