"""One switch in a fork: its files are checked, its load is rehearsed, and a model is overwritten or built."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from ...common.errors import CheckpointError, is_out_of_memory
from ...common.units import MIB
from ...formats.contents import Contents
from ...manager.service import Service
from ...system import heap
from ...system.arena import ARENA
from ...timing.log import explain
from ...timing.recorder import Recorder
from ...timing.report import BUILD, HOST
from ..webui.hashes import Hashes
from ..webui.transaction import Switch, SwitchCall
from . import blueprint as blueprints
from .blueprint import Blueprint
from .build import Build
from .design import Design, NotReusableError
from .files import HostReader, ModelFile
from .filling import Filling
from .part import Part
from .patchers import Patcher
from .placeholders import NeedsValuesError, Placeholders
from .placement import Placement
from .uploads import patchers_of, weights_of

Rehearsal = Callable[["ForkSwitch", Placeholders], Design]

_QUOTED_CHARACTERS = 200
_REHEARSAL_BYTES = 64 * MIB  # A host that reads more is converting the file, which should happen only once.


class ForkSwitch(Switch):
    """One attempt at a switch in Forge, Neo or reForge."""

    def __init__(
        self,
        call: SwitchCall[Any],
        recorder: Recorder,
        service: Service,
        hashes: Hashes,
        *,
        patcher: Patcher,
        placement: Placement,
    ) -> None:
        super().__init__(call, recorder, service, hashes)
        self.files: dict[str, ModelFile] = {}  # By the host's name for each, the checkpoint first.
        self.contents = Contents("")
        self.placeholders: Placeholders | None = None  # Only during a rehearsal.
        self.design: Design | None = None
        self.reused: Any = None  # The model to overwrite.
        self.is_done = False  # The model is whole. Whatever an extension loads next is its own affair.
        self.has_freed_weights = False  # Those of the previous model, so that the host need not collect garbage.
        self._patcher = patcher
        self._placement = placement
        self._rehearsal: Rehearsal | None = None
        self._why_no_design = ""
        self._discarded: tuple[Any, str] | None = None

    @property
    def checkpoint(self) -> ModelFile:
        return self.files[self.info.filename]

    @cached_property
    def build(self) -> Build:
        """Used if there is no model to overwrite, once the previous one has gone."""
        return Build(self.recorder, self._placement, self.design)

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
        self.checkpoint.load.hash_job = self.hashes.begin(self.info, self.checkpoint.identity)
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
            self.reused, self.recorder.reuses_model = outgoing, True
        elif outgoing is not None:
            self._discarded = (outgoing, obstacle)
        self.recorder.mark("Identify the architecture")

    def let_go(self) -> list[Part]:
        """Takes apart a model that is not overwritten. Returns the parts that the next one may use."""
        discarded, self._discarded = self._discarded, None
        if discarded is None:
            return []
        model, reason = discarded
        blueprint = blueprints.attached_to(model)
        blueprints.detach(model)
        self.recorder.note_rebuild(reason)
        self.service.held_files = frozenset()
        if isinstance(blueprint, str):
            return []
        _wait_for_gpu()
        with blueprint.in_mode_of_build():
            parts = blueprint.dismantle(model, self.design)
        self.has_freed_weights = True
        self.service.held_files = frozenset(file for part in parts for file in part.files)
        return parts

    def overwrite(self) -> Any:
        """Writes the selection into the model that is there, wherever its memory manager has put each weight."""
        model, blueprint, filling = self.reused, blueprints.attached_to(self.reused), Filling()
        assert self.design is not None
        assert isinstance(blueprint, Blueprint)
        _wait_for_gpu()
        with blueprint.in_mode_of_build():
            released = blueprint.renew(model, self.design, filling)
            filling.run(self.recorder)
            self._hand_over(released)
        self._note_held_files(blueprint)
        self.recorder.note(f"The running model was {'refilled' if released else 'overwritten'} in place.")
        return model

    def adopt(self, model: Any) -> None:
        """Prepares the model, just built, for being overwritten later."""
        if self.build.has_constructed or not ARENA.is_open:  # Otherwise no weight has come from the heap.
            heap.trim()  # Not earlier, since memory that the new weights take over needs no first touch.
        self.recorder.mark("Put the model together", kind=BUILD)
        self.recorder.describe(list(weights_of(model)))
        blueprint: Blueprint | str
        try:
            blueprint = Blueprint(model, self.build, self._design_after_build(), self._patcher)
        except NotReusableError as reason:
            blueprint = f"the previous one could not be reused: {reason}"
        except Exception as error:  # The model is whole, whatever has changed in the host.
            blueprint = f"the previous one is not laid out as expected ({explain(error)})"
        blueprints.attach(model, blueprint)
        self._note_held_files(blueprint)
        self.recorder.mark("Check the model for later reuse", kind=BUILD)
        if self._placement.has_used_gpu:
            self._hand_over(list(patchers_of(model).values()))

    def _hand_over(self, patchers: list[Any]) -> None:
        for patcher in patchers:
            self._placement.hand_over(patcher, self._patcher)
        if patchers:
            self.recorder.mark("Tell the web UI's memory manager", kind=HOST)

    def _note_held_files(self, blueprint: Blueprint | str) -> None:
        """A module that stays chosen is kept. The checkpoint is not, since extensions write into that."""
        if isinstance(blueprint, Blueprint):
            blueprint.forget(self.checkpoint.identity)
        self.service.held_files = frozenset(blueprint.files if isinstance(blueprint, Blueprint) else ())

    def _design_after_build(self) -> Design:
        if self.design is None and self._rehearsal is not None:
            self._rehearse(self._rehearsal)  # The build may have answered what the first rehearsal could not.
        if self.design is None:
            raise NotReusableError(self._why_no_design)
        return self.design

    def _rehearse(self, rehearsal: Rehearsal, *, is_trusted: bool = False) -> None:
        self.placeholders = placeholders = Placeholders(_REHEARSAL_BYTES)
        try:
            design = rehearsal(self, placeholders)
            placeholders.raise_failure()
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
            if is_trusted and not placeholders.bytes_read:
                raise CheckpointError(
                    f"{' + '.join(file.name for file in self.files.values())} is not a model that this web UI "
                    f"recognises: the checkpoint is {self.contents}. Check which web UI and version it was made for. "
                    f"The web UI's error was {explain(error)[:_QUOTED_CHARACTERS]}"
                ) from error
            self._why_no_design = f"the load could not be rehearsed ({explain(error)})"
        finally:
            self.placeholders = None


def _wait_for_gpu() -> None:
    """It may still be reading weights that lie in RAM."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
