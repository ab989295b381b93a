"""The host builds a model from our tensors, and we note what a later overwrite needs to know."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from modules import shared
from torch import Tensor, nn

from ...common.units import GIB
from ...manager.service import Service
from ...system.memory import measure_memory
from ...system.raw import flat_bytes
from ...timing.recorder import Recorder
from ...timing.report import HOST
from ..patches import Function, wrapped
from ..webui.hashes import Hashes
from .design import PlannedWeight
from .files import ModelFile, set_budget

_SPARE_BYTES = 1 * GIB
_VALUES_PER_TENSOR = 47


class Build:
    """One construction of a model by the host: the tensors that it is given, and the settings that it reads."""

    def __init__(self, files: Mapping[str, ModelFile], recorder: Recorder, service: Service, hashes: Hashes) -> None:
        self.modules: dict[str, nn.Module] = {}  # By the names of the design's parts.
        self.samples = Samples()
        self.options: dict[str, Any] = {}
        self._files = files
        self._recorder = recorder
        self._service = service
        self._hashes = hashes
        self._has_room_for_copies: bool | None = None

    def tensors_for(self, filename: str, host_reader: Callable[[], Any], *, must_call_host: bool = False) -> Any:
        """Stands in for the host's reader. Returns our tensors, or whatever that reader returns."""
        file, recorder = self._files[filename], self._recorder
        needs_our_reader = bool(file.identity.shards)
        has_room = self._make_room()
        if must_call_host and not needs_our_reader:
            recorder.note("Another extension takes part in loading, so the web UI's own reader was used.")
        elif file.load is not None and (has_room or file.is_warm or needs_our_reader):
            tensors = file.private_tensors()
            self._hashes.no_more_bytes(filename)
            self.samples.take(file, tensors)
            return tensors
        elif file.load is not None:
            recorder.note(f"RAM is short for {file.name}, so the web UI's own reader mapped it.")
        if file.load is not None:
            file.load.forget_unpacked()
        is_in_ram = file.read_into_page_cache()
        self._hashes.no_more_bytes(filename)
        result = host_reader()
        if is_in_ram:  # Otherwise each sample would be a seek.
            self.samples.take(file, result[0] if isinstance(result, tuple) else result)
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
                self.options[name] = copy.deepcopy(value)
            return value

        builder = threading.get_ident()
        with wrapped(type(shared.opts), "__getattr__", note_option):
            yield

    def _make_room(self) -> bool:
        """Our tensors and the host's exist together for a moment. Pages that it maps cost nothing to drop."""
        if self._has_room_for_copies is None:
            files = list(self._files.values())
            nbytes = sum(file.nbytes for file in files)
            set_budget(self._service, files, (), nbytes)
            self._has_room_for_copies = 2 * nbytes + _SPARE_BYTES <= measure_memory().available
        return self._has_room_for_copies


class Samples:
    """A few values of each stored tensor, to check a rehearsal against the model that the host then builds."""

    def __init__(self) -> None:
        self._taken: dict[tuple[ModelFile, str], tuple[int, Tensor]] = {}

    def take(self, file: ModelFile, tensors: Mapping[str, Tensor]) -> None:
        for name in file.names:
            if name in tensors:
                step = tensors[name].numel() // _VALUES_PER_TENSOR + 1
                self._taken[file, name] = (step, tensors[name].reshape(-1)[::step].to("cpu", copy=True))

    def agree(self, weight: PlannedWeight, built: Tensor) -> bool:
        """Whether a plain cast of the weight gives the host's bits."""
        if isinstance(weight.source, Tensor):
            return _same_bits(weight.source, built)
        file, name, first = weight.source
        if (file, name) not in self._taken:
            return False
        step, values = self._taken[file, name]
        found = built.detach().reshape(-1)[-first % step :: step]
        return _same_bits(values[-(-first // step) :][: len(found)], found)


def _same_bits(expected: Tensor, found: Tensor) -> bool:
    pair = (expected.to(found.dtype), found.detach().cpu())
    return torch.equal(*(flat_bytes(tensor.contiguous()) for tensor in pair))
