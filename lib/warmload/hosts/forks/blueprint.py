"""What a model was like when the host built it, so that another selection can be written into it."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

import torch
from modules import processing
from torch import nn

from ...formats.contents import TEXT_ENCODER
from ...system.identity import FileIdentity
from ..webui.structure import Structure, all_modules
from .build import Build, kind_of
from .built_dtypes import BuiltDtypes
from .conditions import Conditions
from .design import Design, NotReusableError
from .filling import Filling
from .part import Part
from .patchers import Patcher, complete_unload
from .placeholders import PartWeights, files_of
from .placement import is_on_gpu
from .snapshot import Snapshot

_ATTRIBUTE = "_warmload_blueprint"  # On the model, so that both are freed together.
_VIEWS = ("forge_objects", "forge_objects_original", "forge_objects_after_applying_lora")
_MEMORY_MANAGERS_OWN = ("current_device", "size", "pinned", "backup", "backup_buffers", "object_patches_backup")


class Blueprint:
    """A model as it was built: its traits, parts and attributes."""

    def __init__(self, model: Any, build: Build, design: Design, patcher_kind: Patcher) -> None:
        """Call it on a model just built."""
        self.parts: dict[str, Part] = {}
        self._conditions = Conditions(design.traits, build.options)
        for name, weights in design.parts.items():
            if (module := build.modules.get(name)) is None:
                raise NotReusableError("the web UI does not use every part of it")
            if module not in build.parts:
                raise NotReusableError("the web UI converts its weights while loading")
            self.parts[name] = build.parts[module]
            self.parts[name].settle(weights, self._conditions)
        self._structures = {name: Structure(part.module) for name, part in self.parts.items()}
        self._dtypes = {name: BuiltDtypes(part) for name, part in self.parts.items()}
        self._is_inference = torch.is_inference_mode_enabled()

        objects = model.forge_objects
        self._patcher_kind = patcher_kind
        self._patchers: list[tuple[Any, list[str]]] = []  # Each with the names of its parts.
        for patcher in (objects.unet, objects.clip.patcher, objects.vae.patcher):
            patcher_kind.require_fields(patcher)
            layers = set(all_modules(patcher.model))
            self._patchers.append((patcher, [name for name, part in self.parts.items() if part.module in layers]))
        if sum(len(names) for _, names in self._patchers) != len(self.parts):
            raise NotReusableError("the web UI does not use every part of it")
        self._sampler = sampler = objects.unet.model
        self._sampler_functions = _own_functions(sampler)
        self._schedules = [child for child in sampler.children() if child is not sampler.diffusion_model]
        self._snapshot = Snapshot()
        for thing in (model, *(getattr(model, view) for view in _VIEWS), objects.clip, objects.vae, *self._schedules):
            self._snapshot.add(vars(thing), except_for=[_ATTRIBUTE])
        for patcher, _ in self._patchers:
            self._snapshot.add(vars(patcher), except_for=_MEMORY_MANAGERS_OWN)
        self._snapshot.add(sampler._modules)

    @property
    def files(self) -> set[FileIdentity]:
        """Those whose weights a switch can keep."""
        return {file for part in self.parts.values() for file in part.files}

    def forget(self, file: FileIdentity) -> None:
        for part in self.parts.values():
            part.forget(file)

    def obstacle(self, design: Design) -> str | None:
        """Why writing into it would not give what a new build gives, if so. It follows "because"."""
        if (difference := self._conditions.difference(design)) is not None:
            return difference
        if not all(part.fits(design.parts[name]) for name, part in self.parts.items()):
            return "the quantisation differs from the previous one's"
        if not _own_functions(self._sampler) <= self._sampler_functions:  # As after Neo's torch.compile.
            return "a patch or an extension has changed the previous one"
        return next(filter(None, map(self._obstacle_in, self.parts)), None)

    def renew(self, model: Any, design: Design, filling: Filling) -> list[Any]:
        """Makes the model as good as new, once `filling` has run. Returns the patchers taken off the host's list."""
        self._restore_attributes(model)
        self._note_casts()
        stale = {name: part.stale(design.parts[name]) for name, part in self.parts.items()}
        released = []
        for patcher, names in self._patchers:
            complete_unload(patcher)  # First, since a move replaces tensors.
            overwritten = {id(tensor) for name in names for tensor in self.parts[name].tensors_at(stale[name])}
            device = None
            if any(self.parts[name].needs_refill(stale[name]) for name in names):
                device = patcher.load_device if is_on_gpu(patcher) else patcher.offload_device
                self._patcher_kind.release(patcher, overwritten)
                vars(patcher.model).pop("gguf_baked", None)  # The host repacks GGUF tensors when it next lists them.
                released.append(patcher)
            else:
                self._patcher_kind.undo(patcher, overwritten)
            for name in names:
                self.parts[name].write(stale[name], device, filling)
        return released

    def before_first_use(self, patcher: Any) -> None:
        """A new text encoder gets its LoRAs before the host widens its embeddings, so the sums are rounded."""
        own, names = next((each for each in self._patchers if each[0].model is patcher.model), (None, []))
        widened = {id(tensor) for name in names for tensor in self.parts[name].widened}
        patched = self._patcher_kind.patched_keys(patcher) if widened else ()
        if any(id(attrgetter(key)(patcher.model)) in widened for key in patched):
            with self.in_mode_of_build():
                self._patcher_kind.release(patcher, ())  # A kept one may still have earlier LoRAs.
                for name in names:
                    self.parts[name].narrow()
                if is_on_gpu(own):
                    self._patcher_kind.count_as_loaded(own)

    def in_mode_of_build(self) -> torch.inference_mode:
        return torch.inference_mode(self._is_inference)

    def dismantle(self, model: Any, design: Design | None) -> list[Part]:
        """Frees all weights but those that the next model, of that design, can keep. Returns the parts fit for reuse.

        The host then has nothing to copy to RAM, and need not look for the model's remains.
        """
        self._restore_attributes(model)
        self._note_casts()
        sound = [name for name in self.parts if self._obstacle_in(name) is None]
        planned = design.parts.values() if design else ()
        kept = [name for name in sound if _can_keep(self.parts[name], planned)]
        for patcher, names in self._patchers:
            emptied = [self.parts[name] for name in names if name not in kept]
            self._patcher_kind.release(patcher, {id(tensor) for part in emptied for tensor in part.tensors_at()})
            for part in emptied:
                part.empty()
        return [self.parts[name] for name in sound]

    def _obstacle_in(self, name: str) -> str | None:
        part = self.parts[name]
        if self._structures[name].is_altered(part.module, by_forwards_too=True):
            return "a patch or an extension has changed the previous one"
        if not self._dtypes[name].can_be_restored():
            return "an extension has changed the previous one's precision"
        return part.obstacle

    def _note_casts(self) -> None:
        """The host's own cast of embeddings stays. A part that an extension has cast is written anew."""
        for name, part in self.parts.items():
            is_encoder = kind_of(name) == TEXT_ENCODER
            was_cast = bool(is_encoder or part.files) and not self._dtypes[name].are_intact()
            part.note_widened(is_by_host=is_encoder and not was_cast)
            if was_cast:
                part.forget()

    def _restore_attributes(self, model: Any) -> None:
        if getattr(model, "tiling_enabled", False):
            processing.apply_circular_forge(model, False)
        devices = [next((buffer.device for buffer in schedule.buffers()), None) for schedule in self._schedules]
        self._snapshot.restore()
        for schedule, device in zip(self._schedules, devices, strict=True):
            schedule.to(device)  # Where the memory manager believes it to be.


def attach(model: Any, blueprint: Blueprint | str) -> None:
    """Or, in its place, why the model cannot be reused."""
    vars(model)[_ATTRIBUTE] = blueprint


def attached_to(model: Any) -> Blueprint | str:
    found: Blueprint | str | None = getattr(model, _ATTRIBUTE, None)
    return found or "the previous one was built without Warmload"


def detach(model: Any) -> None:
    """Forge copies a discarded model to RAM if anything still holds its patchers."""
    getattr(model, "__dict__", {}).pop(_ATTRIBUTE, None)


def _can_keep(part: Part, planned: Collection[PartWeights]) -> bool:
    files = part.files
    return bool(files) and any(files & files_of(weights) and part.fits(weights) for weights in planned)


def _own_functions(module: nn.Module) -> set[str]:
    return {name for name, value in vars(module).items() if callable(value)}
