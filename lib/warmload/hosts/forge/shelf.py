"""The parts and tokenizers of earlier models, which Forge and Neo get where new ones would be the same."""

import importlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ...common.units import MIB
from ...timing.report import BUILD
from ..forks.build import kind_of
from ..forks.conditions import changed_option, noting_options
from ..forks.design import frozen, plan_used_weights
from ..forks.part import Part
from ..forks.placeholders import NeedsValuesError, PartWeights, files_of
from ..forks.snapshot import Snapshot
from ..forks.switch import ForkSwitch
from ..patches import Function, wrapped
from ..webui.structure import all_parameters

_MAX_PARTS = 12
_MAX_TOKENIZERS = 6  # Qwen's takes about 100 MB.
_MAX_EMPTY_BYTES = 32 * MIB  # What no file fills, such as tables of frequencies.
_IDLE_CONFIG_FIELDS = ("_name_or_path", "_diffusers_version", "transformers_version")


class Component(NamedTuple):
    """The arguments with which the host makes one component of a model."""

    guess: Any  # The config that it has guessed from the checkpoint.
    name: str
    library: str
    class_name: str
    repository: str  # A folder of configs.
    state_dict: Mapping[str, Any] | None


@dataclass
class _Recipe:
    """All that went into a part's construction, beside the layout of its weights, and what came of it."""

    kind: object
    fields: dict[str, object]  # Those of the guessed config that were read. Only a diffusion model reads any.
    parameters: object
    options: dict[str, Any]
    arguments: dict[str, Any]  # What it left in `dynamic_args`.
    snapshot: Snapshot

    def would_repeat(self, kind: object, guess: Any, parameters: object) -> bool:
        return (
            kind == self.kind
            and all(frozen(getattr(guess, name, None)) == value for name, value in self.fields.items())
            and (not self.fields or parameters == self.parameters)
            and changed_option(self.options) is None
        )


class Shelf:
    """Between switches, its parts hold no weights."""

    def __init__(self, deciding_dtypes: Callable[[PartWeights], object], arguments: Iterable[str]) -> None:
        self._deciding_dtypes = deciding_dtypes
        self._arguments = arguments
        self._parts: list[Part] = []  # The newest first.
        self._recipes: WeakKeyDictionary[Part, _Recipe] = WeakKeyDictionary()
        self._tokenizers: dict[object, Any] = {}  # The newest last.

    def put(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if part not in self._recipes:
                part.empty()
            elif part.files or _has_little_left(part):
                self._parts.insert(0, part)
        del self._parts[_MAX_PARTS:]

    def empty_all(self) -> None:
        self._empty([part for part in self._parts if part.files])

    def provide(
        self, switch: ForkSwitch, component: Component, construct: Callable[[], Any], parameters: object
    ) -> Any:
        """`parameters` are those of the selection, such as the storage precision, beside its files."""
        build, recorder = switch.build, switch.recorder
        recorder.mark("Sort the weights into parts", kind=BUILD)
        if component.name.startswith("tokenizer"):
            made = self._tokenizer(component, construct)
        elif (weights := _planned(component)) is None or build.placeholders is None or switch.design is None:
            made = construct()
        else:
            made = self._part(switch, component, weights, construct, parameters)
        if isinstance(made, nn.Module):
            build.modules[component.name] = made
        else:
            recorder.mark(f"Load the {kind_of(component.name)}", kind=BUILD)
        return made

    def _tokenizer(self, component: Component, construct: Callable[[], Any]) -> Any:
        key = (component.name, component.class_name, component.repository)
        self._tokenizers[key] = self._tokenizers.pop(key) if key in self._tokenizers else construct()
        self._tokenizers = dict(list(self._tokenizers.items())[-_MAX_TOKENIZERS:])
        return self._tokenizers[key]

    def _part(
        self,
        switch: ForkSwitch,
        component: Component,
        weights: PartWeights,
        construct: Callable[[], Any],
        parameters: object,
    ) -> Any:
        kind = (component.library, component.class_name, _config_of(component), self._deciding_dtypes(weights))
        files, words = files_of(weights), kind_of(component.name)
        fitting = [
            part
            for part in self._parts
            if self._recipes[part].would_repeat(kind, component.guess, parameters) and part.fits(weights)
        ]
        part = max(fitting, key=lambda part: bool(part.files & files), default=None)
        self._empty([other for other in self._parts if other is not part and other.files & files])
        if part is None:
            return self._construct(switch, component, construct, kind, parameters)
        self._parts.remove(part)
        recipe, is_kept = self._recipes[part], bool(part.files & files)
        recipe.snapshot.restore()
        for name, value in recipe.arguments.items():
            setattr(_dynamic_args(), name, value)
        switch.build.options |= recipe.options
        switch.recorder.note(
            f"The {words} was kept." if is_kept else f"The layers of an earlier {words} were filled again."
        )
        switch.build.reuse(part, component.name, weights)
        return part.module

    def _construct(
        self, switch: ForkSwitch, component: Component, construct: Callable[[], Any], kind: object, parameters: object
    ) -> Any:
        fields: dict[str, object] = {}
        options: dict[str, Any] = {}
        with _noting_fields(component.guess, fields), noting_options(options):
            module = construct()
        if isinstance(module, nn.Module) and (part := switch.build.parts.get(module)) is not None:
            arguments = {name: getattr(_dynamic_args(), name, None) for name in self._arguments if fields}
            snapshot = Snapshot()
            snapshot.add_layers(module, except_for=set(part.refilled_layers))
            self._recipes[part] = _Recipe(kind, fields, parameters, options, arguments, snapshot)
        return module

    def _empty(self, parts: list[Part]) -> None:
        for part in parts:
            part.empty()
            if not _has_little_left(part):
                self._parts.remove(part)


def _has_little_left(part: Part) -> bool:
    """If so, that is moved out of VRAM."""
    tensors = all_parameters(part.module, buffers_too=True)
    if sum(tensor.numel() * tensor.element_size() for tensor in tensors) > _MAX_EMPTY_BYTES:
        return False
    if not all(tensor.is_cpu for tensor in tensors):
        with torch.inference_mode():
            part.module.cpu()
    return True


def _planned(component: Component) -> PartWeights | None:
    with suppress(NeedsValuesError):
        return plan_used_weights(component.state_dict or {}) or None
    return None


def _config_of(component: Component) -> object:
    """Families that share a text encoder or a VAE each have a copy of its config."""
    path = Path(component.repository, component.name, "config.json")
    if not path.is_file():
        return path
    return {key: value for key, value in json.loads(path.read_bytes()).items() if key not in _IDLE_CONFIG_FIELDS}


def _dynamic_args() -> Any:
    return importlib.import_module("backend.args").dynamic_args


@contextmanager
def _noting_fields(guess: Any, fields: dict[str, object]) -> Iterator[None]:
    def note(original: Function, config: Any, name: str) -> Any:
        value = original(config, name)
        if config is guess and not name.startswith("__"):
            fields.setdefault(name, frozen(value))
        return value

    with wrapped(type(guess), "__getattribute__", note):
        yield
