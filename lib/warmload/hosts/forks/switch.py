"""One switch in a fork: checking its files, rehearsing the load, and deciding whether to overwrite or build."""

from collections.abc import Callable, Sequence
from typing import Any

from ...common.errors import CheckpointError, is_out_of_memory
from ...formats.contents import Contents
from ...manager.service import Service
from ...system.identity import FileIdentity
from ...timing.log import explain
from ...timing.recorder import Recorder
from ..webui.hashes import Hashes
from . import blueprint as blueprints
from .blueprint import NotReusableError
from .design import Design
from .files import HostReader, ModelFile
from .placeholders import NeedsValuesError, Placeholders

Rehearsal = Callable[["Switch", Placeholders], Design]


class Switch:
    def __init__(self, info: Any, recorder: Recorder, service: Service, hashes: Hashes) -> None:
        self.info = info
        self.recorder = recorder
        self.service = service
        self.hashes = hashes
        self.files: dict[str, ModelFile] = {}  # By the host's name for each, the checkpoint first.
        self.contents = Contents("")
        self.placeholders: Placeholders | None = None  # Only during a rehearsal.
        self.design: Design | None = None
        self.reused: Any = None  # The model to overwrite.
        self.is_done = False  # The model is whole. Whatever an extension loads next is its own affair.
        self._rehearsal: Rehearsal | None = None
        self._why_no_design = ""
        self._discarded: tuple[Any, str] | None = None

    @property
    def checkpoint(self) -> ModelFile:
        return self.files[self.info.filename]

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

    def design_after_build(self) -> Design:
        if self.design is None and self._rehearsal is not None:
            self._rehearse(self._rehearsal)  # The build may have answered what the first rehearsal could not.
        if self.design is None:
            raise NotReusableError(self._why_no_design)
        return self.design

    def module_sources(self, design: Design) -> dict[str, FileIdentity]:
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
