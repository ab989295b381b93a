"""What a model was like when the host built it, so that another checkpoint can be written into it."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from modules import processing, shared
from torch import Tensor, nn

from ...system.identity import FileIdentity
from ...transfer.slots import Slot, slots_of
from ..webui.structure import Structure, all_modules
from .design import Design, NotReusableError, PartWeights, PlannedWeight, is_unused
from .patchers import Patcher, complete_unload

ValueCheck = Callable[[PlannedWeight, Tensor], bool]  # Whether a plain cast of the weight gives the tensor's bits.

_ATTRIBUTE = "_warmload_blueprint"  # On the model, so that both are freed together.
_VIEWS = ("forge_objects", "forge_objects_original", "forge_objects_after_applying_lora")
_MEMORY_MANAGERS_OWN = ("current_device", "size", "pinned", "backup", "backup_buffers", "object_patches_backup")
_PLAIN_TYPES = (Tensor, nn.Parameter)
_UNQUANTISED = (torch.float16, torch.bfloat16, torch.float32)
_CONTAINERS = (dict, OrderedDict, list, set)


class Blueprint:
    """A model as it was built: its traits, layers, dtypes and attributes."""

    def __init__(
        self,
        model: Any,
        modules: Mapping[str, nn.Module],
        design: Design,
        agrees: ValueCheck,
        options: dict[str, Any],
        patcher_kind: Patcher,
    ) -> None:
        """Call it on a model just built. `options` are the settings that the host read while building."""
        if design.parts.keys() - modules.keys():
            raise NotReusableError("the web UI does not use every part of it")
        self._modules = {name: modules[name] for name in design.parts}
        self._dtypes = {name: _check(modules[name], part, agrees) for name, part in design.parts.items()}
        self._structures = {name: Structure(module) for name, module in self._modules.items()}
        self._built_dtypes = {name: _built_dtypes(modules[name], part) for name, part in design.parts.items()}
        self._traits = design.traits
        self._options = options
        self.sources: dict[str, FileIdentity] = {}  # The parts that came from a file of their own.

        objects = model.forge_objects
        self._patcher_kind = patcher_kind
        self._patchers = [objects.unet, objects.clip.patcher, objects.vae.patcher]
        for patcher in self._patchers:
            patcher_kind.require_fields(patcher)
        self._sampler = sampler = objects.unet.model
        self._sampler_functions = _own_functions(sampler)
        self._schedules = [child for child in sampler.children() if child is not sampler.diffusion_model]
        self._snapshot = Snapshot()
        for thing in (model, *(getattr(model, view) for view in _VIEWS), objects.clip, objects.vae, *self._schedules):
            self._snapshot.add(vars(thing), except_for=[_ATTRIBUTE])
        for patcher in self._patchers:
            self._snapshot.add(vars(patcher), except_for=_MEMORY_MANAGERS_OWN)
        self._snapshot.add(sampler._modules)

    def obstacle(self, design: Design) -> str | None:
        """Why overwriting would not give what a new build gives, if so. It follows "because"."""
        for trait in design.traits | self._traits:
            if self._traits.get(trait) != design.traits.get(trait):
                return f"the {trait} differs from the previous one's"
        for name, value in self._options.items():
            if getattr(shared.opts, name, None) != value:
                return f"the setting {name} has changed"
        is_wrapped = not _own_functions(self._sampler) <= self._sampler_functions  # As by Neo's torch.compile.
        if is_wrapped or any(self._structures[n].is_altered(m, by_forwards_too=True) for n, m in self._modules.items()):
            return "a patch or an extension has changed the previous one"
        if not all(dtypes.can_be_restored() for dtypes in self._built_dtypes.values()):
            return "an extension has changed the previous one's precision"
        return None

    def holds(self, part: str, file: FileIdentity) -> bool:
        """Whether a part is still as it was written from that file."""
        return self.sources.get(part) == file and self._built_dtypes[part].are_intact()

    def renew(self, model: Any, parts: Mapping[str, PartWeights]) -> list[tuple[PlannedWeight, Tensor]]:
        """Makes the model as good as new. Returns each weight of `parts` with the tensor that must get it."""
        if getattr(model, "tiling_enabled", False):
            processing.apply_circular_forge(model, False)
        self._restore_attributes()
        for patcher in self._patchers:
            complete_unload(patcher)  # First, since a move replaces tensors.
        slots = [
            (parts[name][key], slot, self._dtypes[name][key])
            for name in parts
            for key, slot in _keyed_slots(self._modules[name], parts[name])
            if key is not None
        ]
        overwritten = {id(slot.tensor) for _, slot, _ in slots}
        for patcher in self._patchers:
            self._patcher_kind.undo(patcher, overwritten)
        for _, slot, dtype in slots:
            # The hosts widen embeddings on first use, and may have adopted pages that map the old file.
            if slot.tensor.dtype != dtype or _is_mapped(slot.tensor):
                with torch.inference_mode(slot.tensor.is_inference()):
                    slot.assign(slot.empty(slot.tensor.device, dtype))
        return [(weight, slot.tensor) for weight, slot, _ in slots]

    def _restore_attributes(self) -> None:
        devices = [next((buffer.device for buffer in schedule.buffers()), None) for schedule in self._schedules]
        self._snapshot.restore()
        for schedule, device in zip(self._schedules, devices, strict=True):
            schedule.to(device)  # Where the memory manager believes it to be.


class Snapshot:
    """Attributes as they were, to be put back into the very objects that others still hold."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any, Collection[str]]] = {}

    def add(self, container: Any, except_for: Collection[str] = ()) -> None:
        """A container, such as `vars(thing)`, with the plain containers inside it."""
        if type(container) not in _CONTAINERS or id(container) in self._saved:
            return
        saved = copy.copy(container)
        for key in except_for:
            saved.pop(key, None)
        self._saved[id(container)] = (container, saved, except_for)
        for value in saved.values() if isinstance(saved, dict) else saved:
            self.add(value)

    def restore(self) -> None:
        for container, saved, except_for in self._saved.values():
            if isinstance(container, list):
                container[:] = saved
            elif isinstance(container, set):
                container.clear()
                container |= saved
            else:
                for key in container.keys() - saved.keys() - set(except_for):
                    del container[key]
                container.update(saved)


class _BuiltTensor(NamedTuple):
    """Where a layer keeps one tensor, and how that was built."""

    table: Mapping[str, Tensor | None]
    attribute: str
    dtype: torch.dtype
    is_stored: bool  # In a file, so that an overwrite writes it.
    is_embedding: bool


class BuiltDtypes:
    """The dtype that each parameter and buffer of a part was built with, for noticing later casts."""

    def __init__(self, part: nn.Module, stored: Collection[int]) -> None:
        """`stored` holds the ids of the tensors whose values came from a file."""
        tensors = [
            (layer, table, attribute, tensor)
            for layer in all_modules(part)
            for table in (layer._parameters, layer._buffers)
            for attribute, tensor in table.items()
            if tensor is not None
        ]
        embeddings = {id(tensor) for layer, _, _, tensor in tensors if isinstance(layer, nn.Embedding)}
        self._places = [
            _BuiltTensor(table, attribute, tensor.dtype, id(tensor) in stored, id(tensor) in embeddings)
            for _, table, attribute, tensor in tensors
        ]

    def are_intact(self) -> bool:
        """Whether the part may stay as it is. The hosts widen embeddings before each use, in a new model too."""
        return all(place.is_embedding and dtype == torch.float32 for place, dtype in self._casts())

    def can_be_restored(self) -> bool:
        """Whether an overwrite undoes every cast. Whoever quantises a layer changes more than its weight."""
        return all(place.is_stored and dtype in _UNQUANTISED for place, dtype in self._casts())

    def _casts(self) -> Iterator[tuple[_BuiltTensor, torch.dtype]]:
        for place in self._places:
            tensor = place.table.get(place.attribute)
            if tensor is not None and tensor.dtype != place.dtype:
                yield place, tensor.dtype


def attach(model: Any, blueprint: Blueprint | str) -> None:
    """Or, in its place, why the model cannot be reused."""
    vars(model)[_ATTRIBUTE] = blueprint


def attached_to(model: Any) -> Blueprint | str:
    found: Blueprint | str | None = getattr(model, _ATTRIBUTE, None)
    return found or "the previous one was built without Warmload"


def detach(model: Any) -> None:
    """Forge copies a discarded model to RAM if anything still holds its patchers."""
    getattr(model, "__dict__", {}).pop(_ATTRIBUTE, None)


def _check(module: nn.Module, part: PartWeights, agrees: ValueCheck) -> dict[str, torch.dtype]:
    """Holds a rehearsal to what the host really built. Returns the dtype that each weight got."""
    dtypes: dict[str, torch.dtype] = {}
    for key, slot in _keyed_slots(module, part):
        if type(slot.tensor) not in _PLAIN_TYPES:
            raise NotReusableError("its layers are quantised")
        if key is None:
            if slot.is_parameter and not is_unused(slot.names[0]) and "text_projection" not in slot.names[0]:
                raise NotReusableError(f"its files have no {slot.names[0]}")
        elif slot.tensor.shape.numel() != part[key].shape.numel() or not agrees(part[key], slot.tensor):
            raise NotReusableError(f"the web UI converts {key} while loading")
        else:
            dtypes.update(dict.fromkeys(_keys_of(slot), slot.tensor.dtype))
    # A surplus layer is ignored. Anything else, such as a scale, may have shaped the model.
    if extra := [key for key in part if key not in dtypes and not key.endswith((".weight", ".bias"))]:
        raise NotReusableError(f"it is quantised or has extra data ({extra[0]})")
    return dtypes


def _built_dtypes(module: nn.Module, part: PartWeights) -> BuiltDtypes:
    return BuiltDtypes(module, {id(slot.tensor) for key, slot in _keyed_slots(module, part) if key is not None})


def _keyed_slots(module: nn.Module, part: PartWeights) -> Iterator[tuple[str | None, Slot]]:
    for slot in slots_of(module):
        yield next((key for key in reversed(_keys_of(slot)) if key in part), None), slot


def _keys_of(slot: Slot) -> list[str]:
    return [name.replace(".wrapped.", ".") for name in slot.names]  # Textual inversion wraps the embeddings.


def _own_functions(module: nn.Module) -> set[str]:
    return {name for name, value in vars(module).items() if callable(value)}


def _is_mapped(tensor: Tensor) -> bool:
    resizable = getattr(tensor.untyped_storage(), "resizable", None)  # Without it, the pages are copied on write.
    return tensor.is_cpu and resizable is not None and not resizable() and not tensor.is_pinned()
