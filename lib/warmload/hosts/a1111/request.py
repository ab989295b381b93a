"""The request for images that a thread is serving. A switch for one differs from a user's own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from modules import sd_models

from ..patches import Function
from ..webui import settings
from ..webui.clients import CLIENT, Options
from ..webui.structure import Structure

_BUILT_IN = "extensions-builtin"


class ImageRequest(threading.local):
    """This thread's request. The host runs the scripts' `before_process`, loads its checkpoint, then generates."""

    is_generating = False
    _arriving: Any = None
    _structure_on_arrival: Structure | None = None
    _selection_to_restore: Any = None

    def __init__(self) -> None:
        self.models: WeakSet[Any] = WeakSet()  # Those that have drawn for the job under way.

    def before_process(self, original: Function, runner: Any, p: Any) -> Any:
        model = sd_models.model_data.sd_model
        # Looking at every layer takes 5 to 15 ms, and the web UI's own scripts add none.
        may_add_layers = any(_BUILT_IN not in str(each.filename) for each in runner.ordered_scripts("before_process"))
        structure = Structure(model) if model is not None and may_add_layers else None
        result = original(runner, p)
        self._arriving, self._structure_on_arrival = p, structure
        self._selection_to_restore = settings.selection() if self._overrides_for_now else None
        return result

    @contextmanager
    def loading_checkpoint(self) -> Iterator[None]:
        """It ends the arrival, so that a request which fails here leaves nothing behind."""
        if self.is_generating and (model := sd_models.model_data.sd_model) is not None:
            self.models.add(model)
        try:
            yield
        finally:
            self._arriving = self._structure_on_arrival = None

    @contextmanager
    def generating(self) -> Iterator[None]:
        was_generating, self.is_generating = self.is_generating, True
        try:
            yield
        finally:
            self.is_generating = was_generating
            if not was_generating:
                self.models.clear()

    @property
    def coming_options(self) -> Options:
        """Those that the request is setting. The host may not have come to all of them yet."""
        return self._arriving.override_settings if self._arriving is not None else CLIENT.posted or {}

    @property
    def is_under_way(self) -> bool:
        return self.is_generating or self._arriving is not None

    @property
    def only_borrows(self) -> bool:
        """Whether the selection stays as it is: for a refiner, a hires pass, an override or a grid."""
        return bool(self.is_generating or sd_models.SkipWritingToConfig.skip or self._overrides_for_now)

    @property
    def users_choice(self) -> Any:
        """The selection, as it will be after the request."""
        return (self._selection_to_restore if self.is_under_way else None) or settings.selection()

    @property
    def _overrides_for_now(self) -> bool:
        p = self._arriving
        return p is not None and "sd_model_checkpoint" in p.override_settings and p.override_settings_restore_afterwards

    def needs_added_layers(self) -> bool:
        """Hooks and layers that an extension, such as AnimateDiff, has put into the running model for this request."""
        model, structure = sd_models.model_data.sd_model, self._structure_on_arrival
        return self.is_generating or (model is not None and structure is not None and structure.is_altered(model))
