"""The host builds a model from placeholders, and the weights stream into each part as the host loads it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ...common.errors import CheckpointError, is_out_of_memory
from ...loader.retry import release_frames
from ...system.arena import ARENA
from ...timing.log import explain
from ...timing.recorder import Recorder
from ...timing.report import BUILD, HOST
from ..patches import Function, wrapped
from .conditions import noting_options
from .design import Design, is_unused
from .files import ModelFile
from .filling import Filling
from .part import Part
from .placeholders import NeedsValuesError, PartWeights, Placeholder, Placeholders, plan_weights
from .placement import Placement


class Build:
    """One construction of a model by the host: the parts that it has loaded, and the settings that it has read."""

    def __init__(self, recorder: Recorder, placement: Placement, design: Design | None) -> None:
        self.parts: dict[nn.Module, Part] = {}
        self.modules: dict[str, nn.Module] = {}  # By the names of the design's parts.
        self.options: dict[str, Any] = {}
        self.placement = placement
        self.placeholders: Placeholders | None = Placeholders()  # None once they have failed.
        self._recorder = recorder
        self._design = design
        self._reused: set[nn.Module] = set()

    @property
    def has_constructed(self) -> bool:
        """Whether some part has new layers, or ones that make their own tensors."""
        return not self.parts or any(m not in self._reused or part.refilled_layers for m, part in self.parts.items())

    def run(self, construct: Callable[[], Any]) -> Any:
        """Should placeholders not do for the host, it constructs again, from what its own reader gives."""
        assert self.placeholders is not None
        with noting_options(self.options):
            try:
                with wrapped(nn.Module, "load_state_dict", self._load_state_dict):
                    model = construct()
                self.placeholders.raise_failure()
            except Exception as error:
                self.placeholders.raise_failure()
                if isinstance(error, CheckpointError) or is_out_of_memory(error) or not self.placeholders.were_made:
                    raise
                self._recorder.note(f"The weights could not be streamed ({explain(error)}), so the web UI read them.")
                release_frames(error)
            else:
                return model
            self.parts, self.modules, self.placeholders = {}, {}, None
            return construct()

    def tensors_for(self, file: ModelFile, host_reader: Callable[[], Any], *, must_call_host: bool = False) -> Any:
        """Stands in for the host's reader. Returns placeholders, or whatever that reader returns."""
        if must_call_host and not file.identity.shards:
            self._recorder.note("Another extension takes part in loading, so the web UI's own reader was used.")
        elif self.placeholders is not None:
            try:
                return self.placeholders.of(file)
            except NeedsValuesError:
                self._recorder.note(f"Only the web UI's own reader can open {file.name}.")
        file.load.forget_unpacked()
        file.make_room()
        if not file.load.read_into_page_cache():
            self._recorder.bytes_read += file.identity.size
        result = host_reader()
        self._recorder.mark("Open the file with the web UI's own reader", kind=HOST)
        return result

    def reuse(self, part: Part, name: str, weights: PartWeights) -> None:
        """In place of its construction. The part is empty, or holds some of the weights."""
        kind, filling, is_empty = kind_of(name), Filling(), not part.files
        if not is_empty:
            self.placement.note_kept(kind, part.module)
            part.write(part.stale(weights), None, filling)
        else:
            device = self.placement.device_for(kind, part.nbytes(weights)) or torch.device("cpu")
            part.load(weights, device, filling)
        self._fill(filling, are_new=is_empty)
        part.note_filled(self._design)
        self.parts[part.module] = part
        self._reused.add(part.module)

    def _load_state_dict(
        self, original: Function, module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_ours = any(isinstance(each, Placeholder) and each.maker is self.placeholders for each in state_dict.values())
        options = dict(zip(("strict", "assign"), args, strict=False)) | kwargs
        assigns = bool(options.get("assign"))  # Neo constructs on the meta device if the file has the dtype it wants.
        if not is_ours or (assigns and any(hasattr(each, "gguf_cls") for each in state_dict.values())):
            return original(module, state_dict, *args, **kwargs)
        weights, part = plan_weights(state_dict, are_adopted=assigns), Part(module)
        kind = self._kind_of_part_with(weights)
        self._recorder.mark(f"Build the {kind or 'layers'}", kind=BUILD)
        part.expect(weights)
        if assigns:
            part.adopt({key: getattr(each, "blank", each) for key, each in state_dict.items()})
        device = self.placement.device_for(kind, part.nbytes(weights)) if kind else None
        if ARENA.is_open and all(tensor.is_cpu for tensor in part.tensors_at()):
            part.empty_slots()  # The host's constructor has taken fresh memory.
        part.load(weights, device, filling := Filling())
        self._fill(filling, are_new=True)
        missing, unexpected = part.finish_loading(weights)
        if options.get("strict", True) and (missing or unexpected):
            raise RuntimeError(f"{type(module).__name__} lacks {missing}, and has no place for {unexpected}.")
        part.note_filled(self._design)
        self.parts[module] = part
        return _IncompatibleKeys(missing, unexpected)

    def _fill(self, filling: Filling, *, are_new: bool) -> None:
        for file in filling.files:
            if self._design is None or self._design.parts_from(file.identity) > 1:
                file.prepare_passes()
        filling.run(self._recorder, are_new=are_new)

    def _kind_of_part_with(self, weights: PartWeights) -> str | None:
        keys = {key for key in weights if not is_unused(key)}
        parts = self._design.parts if self._design else {}
        return next((kind_of(name) for name, planned in parts.items() if planned.keys() == keys), None)


def kind_of(name: str) -> str:
    """Plain words for a host's name for a part."""
    kind = name.rstrip("_23").replace("_", " ")
    return {"vae": "VAE", "clip": "text encoder", "unet": "diffusion model", "transformer": "diffusion model"}.get(
        kind, kind
    )
