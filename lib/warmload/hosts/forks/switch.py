"""One switch in a fork: its files are checked, its load is rehearsed, and a model is overwritten or built."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...common.errors import CheckpointError, is_out_of_memory
from ...formats.contents import Contents
from ...manager.service import Service
from ...system.identity import FileIdentity
from ...timing.log import explain
from ...timing.recorder import Recorder
from ...timing.report import BUILD
from ...transfer.transfer import Portion
from ..webui.hashes import Hashes
from ..webui.transaction import Switch, SwitchCall
from . import blueprint as blueprints
from .blueprint import Blueprint
from .build import Build
from .design import Design, NeedsValuesError, NotReusableError, Placeholders
from .files import HostReader, ModelFile, set_budget
from .patchers import Patcher
from .uploads import weights_of

Rehearsal = Callable[["ForkSwitch", Placeholders], Design]


class ForkSwitch(Switch):
    """One attempt at a switch in Forge, Neo or reForge."""

    def __init__(self, call: SwitchCall[Any], recorder: Recorder, service: Service, hashes: Hashes) -> None:
        super().__init__(call, recorder, service, hashes)
        self.files: dict[str, ModelFile] = {}  # By the host's name for each, the checkpoint first.
        self.contents = Contents("")
        self.placeholders: Placeholders | None = None  # Only during a rehearsal.
        self.design: Design | None = None
        self.reused: Any = None  # The model to overwrite.
        self.build = Build(self.files, recorder, service, hashes)  # Used if there is none to overwrite.
        self.is_done = False  # The model is whole. Whatever an extension loads next is its own affair.
        self._rehearsal: Rehearsal | None = None
        self._why_no_design = ""
        self._discarded: tuple[Any, str] | None = None

    @property
    def checkpoint(self) -> ModelFile:
        return self.files[self.info.filename]

    @contextmanager
    def running(self) -> Iterator[None]:
        # A switch's many short-lived objects would set off a scan of the whole heap, as long as the switch itself.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with self.hashes.deferred():
                yield
        finally:
            if was_collecting:
                gc.enable()
            self.recorder.settle_source()

    def open(self, modules: Sequence[str], reader: HostReader) -> None:
        """Checks the files. Like `plan`, it leaves the running model alone."""
        for filename in (self.info.filename, *modules):
            self.files[filename] = ModelFile(filename, self.recorder, self.service, reader)
        self.contents = self.checkpoint.require_checkpoint()
        self.checkpoint.feed_hash(self.hashes.begin(self.info, self.checkpoint.identity))
        self.recorder.mark("Check the header")

    def plan(self, rehearsal: Rehearsal | str, outgoing: Any, *, is_trusted: bool) -> None:
        """Decides whether `outgoing` is overwritten. In place of a rehearsal, text says why there is none."""
        blueprint = blueprints.attached_to(outgoing)
        if isinstance(rehearsal, str):
            self._why_no_design = rehearsal
        else:
            self._rehearsal = rehearsal
            self._rehearse(rehearsal, is_trusted=is_trusted)
        if self.design is None:
            obstacle: str | None = self._why_no_design
        else:
            obstacle = blueprint if isinstance(blueprint, str) else blueprint.obstacle(self.design)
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
            self.recorder.note_rebuild(discarded[1])

    def overwrite(self) -> Any:
        """Writes the selection into the model that is there, wherever its memory manager has put each weight."""
        model, design = self.reused, self.design
        blueprint = blueprints.attached_to(model)
        assert design is not None
        assert isinstance(blueprint, Blueprint)
        set_budget(self.service, list(self.files.values()), weights_of(model))
        # A module that stays chosen is left as it is. The checkpoint is not, since extensions write into that.
        sources = self._module_sources(design)
        kept = {name for name, file in sources.items() if blueprint.holds(name, file)}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # The GPU may still be reading weights that lie in RAM.
        written = blueprint.renew(model, {name: part for name, part in design.parts.items() if name not in kept})

        destinations: dict[ModelFile, dict[str, list[Portion]]] = {}
        for weight, tensor in written:
            if isinstance(weight.source, Tensor):
                with torch.inference_mode():
                    tensor.copy_(weight.source.reshape(tensor.shape))
            else:
                file, name, first_element = weight.source
                destinations.setdefault(file, {}).setdefault(name, []).append(Portion(tensor, first_element))
        for file, portions in destinations.items():
            assert file.load is not None
            file.load.fill({name: _simplest(file, name, each) for name, each in portions.items()}, keep=file.names)
        blueprint.sources = sources
        self.recorder.describe([tensor for _, tensor in written])
        self.recorder.note("The running model was overwritten in place.")
        return model

    def adopt(self, model: Any, patcher: Patcher) -> None:
        """Prepares the model, just built, for being overwritten later."""
        self.recorder.mark("Put the model together", kind=BUILD)
        self.recorder.describe(list(weights_of(model)))
        try:
            design = self._design_after_build()
            build = self.build
            blueprint = Blueprint(model, build.modules, design, build.samples.agree, build.options, patcher)
            blueprint.sources = self._module_sources(design)
            blueprints.attach(model, blueprint)
        except NotReusableError as reason:
            blueprints.attach(model, f"the previous one could not be reused: {reason}")
        except Exception as error:  # The model is whole, whatever has changed in the host.
            blueprints.attach(model, f"the previous one is not laid out as expected ({explain(error)})")
        self.recorder.mark("Check the model for later reuse", kind=BUILD)

    def _design_after_build(self) -> Design:
        if self.design is None and self._rehearsal is not None:
            self._rehearse(self._rehearsal)  # The build may have answered what the first rehearsal could not.
        if self.design is None:
            raise NotReusableError(self._why_no_design)
        return self.design

    def _module_sources(self, design: Design) -> dict[str, FileIdentity]:
        """The parts that come from a file of their own."""
        files = {name: design.file_of(name) for name in design.parts}
        return {name: file for name, file in files.items() if file is not None and file != self.checkpoint.identity}

    def _rehearse(self, rehearsal: Rehearsal, *, is_trusted: bool = False) -> None:
        self.placeholders = placeholders = Placeholders()
        try:
            design = rehearsal(self, placeholders)
            if placeholders.failure is not None:
                raise placeholders.failure
            self.design = design
        except CheckpointError:
            raise
        except NeedsValuesError:
            self._why_no_design = "the web UI has to convert or test the weights itself"
        except NotReusableError as reason:
            self._why_no_design = str(reason)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # Rehearsals work in this host, and it saw only names and shapes, so a real load would fail too.
            if is_trusted and not placeholders.reads:
                raise CheckpointError(
                    f"{' + '.join(file.name for file in self.files.values())} is not a model that this web UI "
                    f"recognises: the checkpoint is {self.contents}. Check which web UI and version it was made for."
                ) from error
            self._why_no_design = f"the load could not be rehearsed ({explain(error)})"
        finally:
            self.placeholders = None


def _simplest(file: ModelFile, name: str, portions: list[Portion]) -> Tensor | list[Portion]:
    """A whole tensor with one destination can be read straight into it."""
    is_whole = len(portions) == 1 and portions[0].tensor.numel() == torch.Size(file.shapes[name]).numel()
    return portions[0].tensor if is_whole else portions
