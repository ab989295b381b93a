"""Letting a job sample while a checkpoint's hash is under way. Its infotext waits for the hash instead."""

import ast
import inspect
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from modules import processing, sd_models, shared

from ...common.errors import CheckpointError
from ...system.identity import FileIdentity
from ...timing.log import LoadLog
from ...timing.report import HASH
from ..patches import Function, Patches
from .hashes import Hashes
from .listing import listed_name
from .params_file import KNOWN_WRITE, ParamsFile
from .seams import PRESENT, Seams, definitions

SEAMS: Seams = {"modules.processing": {"StableDiffusionProcessing": PRESENT, "create_infotext": "p, ..."}}

_FIELD = "sd_model_hash"
_OWED = "_warmload_owed"  # On the request itself, so that its copies have it too.
_TITLES = {"Hires checkpoint": "hr_checkpoint_info", "Refiner": "refiner_checkpoint_info"}
_NOTABLE_WAIT_SECONDS = 0.05


class _Owed(NamedTuple):
    """The hashes that stock would have had when a job began."""

    info: Any  # The job's checkpoint. A refiner may since have overwritten its model.
    files: dict[str, FileIdentity]  # By file name.


class _HashField:
    """A request's `sd_model_hash`. While the host has found none to put there, a read asks `find`."""

    def __init__(self, find: Function) -> None:
        self._find = find

    def __get__(self, p: Any, owner: type | None = None) -> Any:
        return None if p is None else vars(p).get(_FIELD) or self._find(p)

    def __set__(self, p: Any, value: Any) -> None:
        vars(p)[_FIELD] = value


class Infotexts:
    """Gives a job's infotexts, file names and params.txt the hashes that they have in stock."""

    def __init__(self, hashes: Hashes, log: LoadLog) -> None:
        self._hashes = hashes
        self._log = log
        self._requests: list[Any] = []  # Those under way. Extensions nest them.
        self._params = ParamsFile(hashes.short_hash, is_nested=lambda: len(self._requests) > 1)
        hashes.on_finished = self._params.complete

    def install(self, patches: Patches) -> None:
        """Without this, each job waits at its start."""
        patches.replace(processing.StableDiffusionProcessing, _FIELD, _HashField(self._model_hash))
        patches.wrap(processing, "create_infotext", self._create_infotext)
        if KNOWN_WRITE in ast.unparse(definitions("modules.processing")["process_images_inner"]):
            patches.replace(processing, "open", self._params.open)

    def settle(self) -> None:
        """Before the patches are undone. A job that is under way, or about to begin, can no longer wait later."""
        if (info := getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)) is not None:
            self._hashes.wait_for(info.filename)
        for p in list(self._requests):
            with suppress(CheckpointError):
                getattr(p, _FIELD, None)

    @contextmanager
    def generating(self, p: Any) -> Iterator[None]:
        """Around each `process_images_inner`."""
        vars(p).pop(_OWED, None)
        if hasattr(model := sd_models.model_data.sd_model, "sd_checkpoint_info"):
            self._begin(p, model)
        self._requests.append(p)
        try:
            yield
            if not vars(p).get(_FIELD):
                self._model_hash(p)  # No image is returned before its file is known to be whole.
        finally:
            self._requests.pop()
            self._params.complete()

    def _begin(self, p: Any, model: Any) -> None:
        info, files = model.sd_checkpoint_info, self._hashes.unfinished()
        self._hashes.require_no_hole(info)
        if not isinstance(inspect.getattr_static(type(p), _FIELD, None), _HashField):
            self._wait_for(info)
        elif files:
            vars(p)[_OWED] = _Owed(info, files)
            self._hashes.hurry(info.filename)
        if not model.sd_model_hash and not shared.cmd_opts.no_hashing:  # Otherwise an image needs nothing of the drive.
            self._hashes.label(model)

    def _model_hash(self, p: Any) -> str | None:
        owed: _Owed | None = vars(p).get(_OWED)
        if owed is None or (file := owed.files.get(owed.info.filename)) is None:
            return None
        if self._params.is_being_drafted:
            return self._params.placeholder(file)
        if not _has_ended_without_image(p):
            self._wait_for(owed.info)
        short_hash = vars(p)[_FIELD] = self._hashes.short_hash(file)
        return short_hash

    def _create_infotext(self, original: Function, p: Any, *args: Any, **kwargs: Any) -> Any:
        getattr(p, _FIELD, None)  # Each saved image has an infotext, but Settings may leave the hash out of that.
        untitled = {}
        for key, info in _titles_lacking_hash(p):
            params, file = p.extra_generation_params, self._hashes.unfinished().get(info.filename)
            if file is not None and self._params.is_being_drafted:
                untitled[key], params[key] = params[key], f"{params[key]} [{self._params.placeholder(file)}]"
            elif not _has_ended_without_image(p):
                self._wait_for(info)
                params[key] = info.short_title
        try:
            return original(p, *args, **kwargs)
        finally:
            if untitled:
                p.extra_generation_params.update(untitled)

    def _wait_for(self, info: Any) -> None:
        """The wait counts towards the checkpoint's last load."""
        began = time.perf_counter()
        self._hashes.wait_for(info.filename)
        self._hashes.repeat_if_failed(info)
        self._hashes.require_no_hole(info)
        if (seconds := time.perf_counter() - began) < _NOTABLE_WAIT_SECONDS:
            return
        if load := next((report for report in self._log.reports if report.checkpoint == listed_name(info)), None):
            phase = "Wait for the hash before the first infotext"
            self._log.amend(load.started_at, lambda report: report.followed_by(phase, seconds, 0, HASH))


def _has_ended_without_image(p: Any) -> bool:
    """The host sets `seeds` for each batch. One that is interrupted later still gives its images."""
    return bool(getattr(shared.state, "interrupted", False)) and getattr(p, "seeds", ()) is None


def _titles_lacking_hash(p: Any) -> Iterator[tuple[str, Any]]:
    """The host notes the title of a pass's checkpoint before it loads it. In stock, any earlier load has hashed it."""
    params, owed = getattr(p, "extra_generation_params", None) or {}, vars(p).get(_OWED)
    refines_again = getattr(p, "iteration", 0) > 0 or params.get("Hires refiner") == "both passes"
    for key, attribute in _TITLES.items():
        info = getattr(p, attribute, None)
        if info is None or params.get(key) != info.name_for_extra:
            continue
        if (owed is not None and info.filename in owed.files) or (key == "Refiner" and refines_again):
            yield key, info
