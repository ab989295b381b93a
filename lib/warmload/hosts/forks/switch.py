"""One switch in a fork: check the files, rehearse the load, then overwrite the model or have one built."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from modules import shared
from torch import Tensor, nn

from ...cache.system import measure_memory
from ...checkpoint.contents import Contents
from ...checkpoint.errors import CheckpointError
from ...loading.transfer import Portion
from ...timing.log import explain
from ...timing.recorder import Recorder
from ...units import GIB
from ..patches import Function, wrapped
from ..service import Service
from ..webui.hashes import Hashes
from . import blueprint as blueprints
from .blueprint import Blueprint, NotReusableError
from .design import Design
from .files import HostReader, ModelFile, cold, share_budget
from .placeholders import NeedsValuesError, Placeholders
from .samples import Samples
from .uploads import weights_of

Rehearsal = Callable[["Switch", Placeholders], Design]

_SPARE_BYTES = 1 * GIB


class Switch:
    def __init__(self, info: Any, recorder: Recorder, service: Service, hashes: Hashes) -> None:
        self.info = info
        self.recorder = recorder
        self.files: dict[str, ModelFile] = {}  # By the host's name for each, the checkpoint first.
        self.contents = Contents("")
        self.placeholders: Placeholders | None = None  # Only during a rehearsal.
        self.reused: Any = None  # The model to overwrite.
        self.touched = False  # From here on, a failure leaves the previous model unusable.
        self.is_done = False  # Whatever an extension loads after that is its own affair.
        self._service = service
        self._hashes = hashes
        self._rehearsal: Rehearsal | None = None
        self._design: Design | None = None
        self._no_design = ""
        self._discarded: tuple[Any, str] | None = None
        self._samples = Samples()
        self._options: dict[str, Any] = {}
        self._supplies_tensors: bool | None = None

    @property
    def checkpoint(self) -> ModelFile:
        return self.files[self.info.filename]

    @property
    def is_rehearsed(self) -> bool:
        return self._design is not None

    def open(self, modules: Sequence[str], reader: HostReader) -> None:
        """Checks the files, without touching the running model."""
        for filename in (self.info.filename, *modules):
            self.files[filename] = ModelFile(filename, self.recorder, self._service.cache, reader)
        self.contents = self.checkpoint.require_checkpoint()
        self.checkpoint.feed_hash(self._hashes.begin(self.info, self.checkpoint.identity))
        self.recorder.mark("Check the header")

    def plan(self, rehearsal: Rehearsal | str, outgoing: Any) -> None:
        """Decides whether `outgoing` is overwritten. In place of a rehearsal, text says why there is none."""
        blueprint = blueprints.attached_to(outgoing)
        if isinstance(rehearsal, str):
            self._no_design = rehearsal
        else:
            self._rehearsal = rehearsal
            self._rehearse(is_trusted=isinstance(blueprint, Blueprint))
        if self._design is None:
            obstacle: str | None = self._no_design
        else:
            obstacle = blueprint if isinstance(blueprint, str) else blueprint.obstacle(self._design)
        if obstacle is None:
            self.reused = outgoing
        elif outgoing is not None:
            self._discarded = (outgoing, obstacle)
        self.recorder.mark("Identify the architecture")

    def let_go(self) -> None:
        """Every check has passed, and a model that is not overwritten will be discarded."""
        discarded, self._discarded = self._discarded, None
        if discarded is not None:
            blueprints.detach(discarded[0])
            self.recorder.note(f"The model was built anew, because {discarded[1]}.")

    def _rehearse(self, *, is_trusted: bool = False) -> None:
        assert self._rehearsal is not None
        self.placeholders = placeholders = Placeholders()
        try:
            self._design = self._rehearsal(self, placeholders)
        except (CheckpointError, MemoryError):
            raise
        except NeedsValuesError:
            self._no_design = "the web UI has to convert or test the weights itself"
        except NotReusableError as reason:
            self._no_design = str(reason)
        except Exception as error:
            # Rehearsals work in this host, and it saw only names and shapes, so a real load would fail too.
            if is_trusted and not placeholders.reads:
                raise CheckpointError(
                    f"{' + '.join(file.name for file in self.files.values())} is not a model that this web UI "
                    f"recognises: the checkpoint is {self.contents}. Check which web UI and version it was made for."
                ) from error
            self._no_design = f"the load could not be rehearsed ({explain(error)})"
        finally:
            self.placeholders = None

    # Overwriting

    def overwrite(self) -> Any:
        model, design = self.reused, self._design
        blueprint = blueprints.attached_to(model)
        assert design is not None
        assert isinstance(blueprint, Blueprint)
        self._budget(weights_of(model))
        sources = self._module_sources(design)
        parts = {
            name: part for name, part in design.parts.items() if blueprint.sources.get(name, 0) != sources.get(name)
        }
        self.touched = True
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # The card may still be reading weights that lie in RAM.
        destinations: dict[ModelFile, dict[str, list[Portion]]] = {file: {} for file in self.files.values()}
        written = blueprint.renew(model, parts)
        with torch.inference_mode():
            for weight, tensor in written:
                if isinstance(weight.source, Tensor):
                    tensor.copy_(weight.source.view(tensor.shape))
                else:
                    file, name, first_element = weight.source
                    destinations[file].setdefault(name, []).append(Portion(tensor, first_element))
        for file, portions in destinations.items():
            if portions and file.load is not None:
                file.load.fill({name: _simplest(file, name, p) for name, p in portions.items()}, keep=file.names)
        blueprint.sources = sources
        self.recorder.describe([tensor for _, tensor in written])
        self.recorder.note("The running model was overwritten in place.")
        return model

    def _module_sources(self, design: Design) -> dict[str, Any]:
        """A module that stays chosen is left as it is. The checkpoint is not: extensions write into that."""
        files = {name: blueprints.file_of(part) for name, part in design.parts.items()}
        return {name: file for name, file in files.items() if file not in (None, self.checkpoint.identity)}

    def _budget(self, weights: Iterable[Tensor], incoming_bytes: int = 0) -> None:
        files = list(self.files.values())
        if cold(files):  # A smaller budget must not evict what is about to be used.
            self._service.rebudget(weights, incoming_bytes)
            share_budget(files, self._service.cache.budget_bytes)

    # Building

    def tensors_for(self, filename: str, host_reader: Callable[[], Any], *, must_call_host: bool) -> Any:
        """Stands in for the host's reader. Returns our tensors, or whatever that reader returns."""
        file = self.files[filename]
        if self._supplies_tensors is None:
            self._supplies_tensors = self._has_room_for_copies()
        if must_call_host:
            self.recorder.note("Another extension takes part in loading, so the web UI's own reader was used.")
        elif file.load is not None and (self._supplies_tensors or file.is_warm):
            tensors = file.private_tensors()
            self._samples.take(file, tensors)
            self._hashes.no_more_bytes(filename)
            return tensors
        elif file.load is not None:
            self.recorder.note(f"RAM is short for {file.name}, so the web UI's own reader mapped it.")
        if file.load is not None:
            file.load.forget_tensors()
        is_in_ram = file.read_ahead()
        self._hashes.no_more_bytes(filename)
        result = host_reader()
        if is_in_ram:  # Otherwise each sample would be a seek.
            self._samples.take(file, result[0] if isinstance(result, tuple) else result)
        self.recorder.bytes_read += 0 if is_in_ram else file.identity.size
        self.recorder.mark("Open the file with the web UI's own reader")
        return result

    def tensors_beside(self, filename: str) -> dict[str, Tensor]:
        """A file that the host loads into the finished model, such as a VAE."""
        recorder = Recorder(filename)
        tensors = ModelFile(filename, recorder, self._service.cache, None).private_tensors()
        self.recorder.bytes_read += recorder.bytes_read
        return tensors

    def _has_room_for_copies(self) -> bool:
        """Ours and the host's exist together for a moment. Pages that it maps cost nothing to drop."""
        nbytes = sum(file.nbytes for file in self.files.values())
        self._budget((), nbytes)
        return 2 * nbytes + _SPARE_BYTES <= measure_memory().available

    @contextmanager
    def building(self) -> Iterator[None]:
        """Notes the settings that construction reads, since a change to any calls for a new model."""

        def note_option(original: Function, options: Any, name: str) -> Any:
            value = original(options, name)
            if name in options.data_labels and threading.get_ident() == builder:
                self._options[name] = copy.deepcopy(value)
            return value

        builder, self.touched = threading.get_ident(), True
        with wrapped(type(shared.opts), "__getattr__", note_option):
            yield

    def adopt(self, model: Any, modules: Mapping[str, nn.Module]) -> None:
        """Prepares a model that the host has just built for being overwritten later."""
        self.recorder.mark("Put the model together")
        self.recorder.describe([parameter for module in modules.values() for parameter in module.parameters()])
        try:
            if self._design is None and self._rehearsal is not None:
                self._rehearse()  # The build may have answered what the first one could not.
            if self._design is None:
                raise NotReusableError(self._no_design)
            blueprint = Blueprint(model, modules, self._design, self._samples, self._options)
            blueprint.sources = self._module_sources(self._design)
            blueprints.attach(model, blueprint)
        except NotReusableError as reason:
            blueprints.attach(model, f"the previous one could not be reused: {reason}")
        except Exception as error:  # The model is whole, whatever has changed in the host.
            blueprints.attach(model, f"the previous one is not laid out as expected ({explain(error)})")
        self.recorder.mark("Check the model for later reuse")


def _simplest(file: ModelFile, name: str, portions: list[Portion]) -> Tensor | list[Portion]:
    """A whole tensor with one destination can be read straight into it."""
    is_whole = len(portions) == 1 and portions[0].tensor.numel() == torch.Size(file.shapes[name]).numel()
    return portions[0].tensor if is_whole else portions
