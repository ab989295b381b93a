"""The host builds a model from our tensors, and we note what a later overwrite needs to know."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from modules import shared
from torch import nn

from ...common.units import GIB
from ...system.memory import measure_memory
from ...timing.log import explain
from ...timing.report import BUILD, HOST
from ..patches import Function, wrapped
from . import blueprint as blueprints
from .blueprint import Blueprint, NotReusableError
from .files import set_budget
from .samples import Samples
from .switch import Switch
from .uploads import weights_of

_SPARE_BYTES = 1 * GIB


class Build:
    def __init__(self, switch: Switch) -> None:
        self.modules: dict[str, nn.Module] = {}  # By the names of the design's parts.
        self._switch = switch
        self._samples = Samples()
        self._options: dict[str, Any] = {}
        self._has_room_for_copies: bool | None = None

    def tensors_for(self, filename: str, host_reader: Callable[[], Any], *, must_call_host: bool = False) -> Any:
        """Stands in for the host's reader. Returns our tensors, or whatever that reader returns."""
        file, recorder = self._switch.files[filename], self._switch.recorder
        needs_our_reader = bool(file.identity.shards)
        has_room = self._make_room()
        if must_call_host and not needs_our_reader:
            recorder.note("Another extension takes part in loading, so the web UI's own reader was used.")
        elif file.load is not None and (has_room or file.is_warm or needs_our_reader):
            tensors = file.private_tensors()
            self._switch.hashes.no_more_bytes(filename)
            self._samples.take(file, tensors)
            return tensors
        elif file.load is not None:
            recorder.note(f"RAM is short for {file.name}, so the web UI's own reader mapped it.")
        if file.load is not None:
            file.load.supply.forget_tensors()
        is_in_ram = file.read_ahead()
        self._switch.hashes.no_more_bytes(filename)
        result = host_reader()
        if is_in_ram:  # Otherwise each sample would be a seek.
            self._samples.take(file, result[0] if isinstance(result, tuple) else result)
        else:
            recorder.bytes_read += file.identity.size
        recorder.mark("Open the file with the web UI's own reader", kind=HOST)
        return result

    @contextmanager
    def noting_options(self) -> Iterator[None]:
        """A change to any setting that construction reads calls for a new model."""

        def note_option(original: Function, options: Any, name: str) -> Any:
            value = original(options, name)
            if threading.get_ident() == builder and name in options.data_labels:
                self._options[name] = copy.deepcopy(value)
            return value

        builder = threading.get_ident()
        with wrapped(type(shared.opts), "__getattr__", note_option):
            yield

    def adopt(self, model: Any) -> None:
        """Prepares the model, just built, for being overwritten later."""
        switch = self._switch
        switch.recorder.mark("Put the model together", kind=BUILD)
        switch.recorder.describe(list(weights_of(model)))
        try:
            design = switch.design_after_build()
            blueprint = Blueprint(model, self.modules, design, self._samples, self._options)
            blueprint.sources = switch.module_sources(design)
            blueprints.attach(model, blueprint)
        except NotReusableError as reason:
            blueprints.attach(model, f"the previous one could not be reused: {reason}")
        except Exception as error:  # The model is whole, whatever has changed in the host.
            blueprints.attach(model, f"the previous one is not laid out as expected ({explain(error)})")
        switch.recorder.mark("Check the model for later reuse", kind=BUILD)

    def _make_room(self) -> bool:
        """Our tensors and the host's exist together for a moment. Pages that it maps cost nothing to drop."""
        if self._has_room_for_copies is None:
            files = list(self._switch.files.values())
            nbytes = sum(file.nbytes for file in files)
            set_budget(self._switch.service, files, (), nbytes)
            self._has_room_for_copies = 2 * nbytes + _SPARE_BYTES <= measure_memory().available
        return self._has_room_for_copies
