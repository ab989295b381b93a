"""The files that a request names. In place of one that it does not list, the host would take another."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fastapi import FastAPI
from modules import call_queue, errors, sd_models, shared, shared_items

from ...common.errors import CheckpointError, quoted
from ...manager.settings import SELECTION
from ...timing.log import explain
from ..patches import Function, Wrapper
from . import clients, settings
from .clients import CLIENT, Options
from .list_changes import LIST_CHANGES, is_listed
from .listing import own_name
from .seams import PRESENT, Seams

SEAMS: Seams = {
    "modules.errors": {"display": "e, task"},
    "modules.scripts": {"ScriptRunner.before_process": "self, p", "ScriptRunner.run": "self, p"},
    "modules.sd_models": {"get_closet_checkpoint_match": PRESENT, "select_checkpoint": PRESENT},
}
_PART_OPTIONS = ("sd_vae", "sd_text_encoder", "forge_additional_modules")
_FILE_NAME = re.compile(r"(.+\.(?:safetensors|ckpt|gguf))(?:\s*\[[^]]+])?", re.IGNORECASE)


class Choices:
    """The checks of a request's checkpoint, in a host that loads one as soon as it is selected."""

    LOADS = True

    def __init__(self, in_loading_thread: Callable[[Callable[[], Any]], Any] = lambda call: call()) -> None:
        self._in_loading_thread = in_loading_thread

    def select(self, choice: str, is_outdated: bool) -> None:
        """An entry of the dropdown. It `is_outdated` if an earlier file of its name is running."""
        with call_queue.queue_lock:  # At its end, a running job may put back the checkpoint that it found.
            shared.opts.set(SELECTION, choice, run_callbacks=False)
            self._in_loading_thread(lambda: sd_models.reload_model_weights(None, None, is_outdated))
        shared.opts.save(shared.config_filename)

    def wrappers(self) -> Iterator[Wrapper]:
        yield errors, "display", CLIENT.display
        yield sd_models, "get_closet_checkpoint_match", partial(LIST_CHANGES.read, _closest_match)
        yield shared_items, "list_checkpoint_tiles", LIST_CHANGES.read
        yield sd_models, "select_checkpoint", _select_checkpoint

    def app_started(self, demo: Any, app: FastAPI) -> None:
        clients.wrap_routes(app, self.set_options)

    def before_process(self, original: Function, runner: Any, p: Any) -> Any:
        if CLIENT.refusal is not None:  # The rest of a grid would be drawn for nothing.
            raise CheckpointError(CLIENT.refusal)
        result = original(runner, p)
        if settings.is_enabled():
            self.check_job(p)
        return result

    def check_job(self, p: Any) -> None:
        for option in _PART_OPTIONS:  # After the job, the host puts back only those that it has stored before.
            if option in p.override_settings and option in shared.opts.data_labels:
                shared.opts.data.setdefault(option, getattr(shared.opts, option))
        name = p.override_settings.get(SELECTION)
        if name != shared.opts.data.get(SELECTION):
            require_listed(name)

    def set_options(self, original: Function, options: Options) -> Any:
        name = options.get(SELECTION)
        require_listed(name)
        is_selected = name is not None and name == shared.opts.data.get(SELECTION)
        result = original(options)
        if is_selected and sd_models.model_data.sd_model is None:  # Its load has failed, as at start-up.
            try:
                shared.opts.data_labels[SELECTION].onchange()
            except Exception as error:
                CLIENT.tell(explain(error))
        return result


def require_listed(name: object) -> None:
    if name and isinstance(name, str) and name not in sd_models.checkpoint_aliases:
        raise not_listed(name)


def not_listed(name: str) -> CheckpointError:
    return CheckpointError(
        f"{quoted(name)} is not in the web UI's list. Check the name and its folder, and refresh the list."
    )


def _select_checkpoint(original: Function) -> Any:
    return (settings.is_enabled() and settings.selection()) or original()


def _closest_match(original: Function, search_string: Any) -> Any:
    """The host looks for part of a title, and would take extra.safetensors for a missing a.safetensors."""
    info = original(search_string)
    is_exact = search_string in sd_models.checkpoint_aliases
    if info is None or (is_exact and is_listed(info)) or not settings.is_enabled():
        return info
    if (file_name := _FILE_NAME.fullmatch(search_string)) is None:
        return info
    ending = "/" + file_name[1].replace("\\", "/")
    entries = list(sd_models.checkpoints_list.values())
    entries.insert(len(entries) if is_exact else 0, info)  # The file of an exact one has gone, perhaps to a subfolder.
    return next((other for other in entries if f"/{own_name(other)}".endswith(ending)), None)
