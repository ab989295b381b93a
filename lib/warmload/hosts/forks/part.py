"""A part of a model, such as its VAE, and the cheapest way to give it the weights of a selection."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...system.arena import ARENA
from ...system.identity import FileIdentity
from ...transfer.slots import Slot, require_fit, slots_of, swap_storage
from .conditions import Conditions
from .design import Design, NotReusableError, is_unused
from .filling import Filling
from .layers import CustomLayer, Place, partition, places_of
from .placeholders import PartWeights, PlannedWeight, StoredAt
from .samples import Samples, same_bits

_Source = tuple[FileIdentity, str, int] | Tensor


class _Layout(NamedTuple):
    """How a slot's tensor was built."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "_Layout":
        return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


class Part:
    """A module that a host has constructed, and where each of its weights came from.

    A weight whose source is unchanged is kept. One in a plain slot is overwritten. Any other is refilled: its layer
    goes back to what it was before it was loaded, and the host's own code loads it again.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.obstacle: str | None = None  # Why it cannot be reused. It follows "because".
        self._unconverted_under: Conditions | None = None  # Those of the last build, if the host left its values alone.
        found = dict(partition(module))
        self._places = {key: place for key, place in found.items() if isinstance(place, Place)}
        self._custom = {prefix: layer for prefix, layer in found.items() if isinstance(layer, CustomLayer)}
        self._layouts: dict[str, _Layout] = {}  # Of the slots that get weights.
        self._prefixes: dict[str, str] = {}  # For each key that a custom layer gets.
        self._exact_keys: set[str] = set()  # Their stored dtype is part of their quantisation.
        self._signature: object = None
        self._sources: dict[str, _Source] = {}
        self._filled_dtypes: dict[str, torch.dtype] = {}
        self._samples: Samples | None = None
        self._widened: set[str] = set()  # Embeddings that the host has cast to fp32, and would cast again.

    # The first load

    def expect(self, weights: PartWeights) -> None:
        """Finds the slot or the layer for each weight."""
        for key, weight in weights.items():
            if key in self._places:
                self._layouts[key] = layout = _Layout.of(self._places[key].tensor)
                if weight.shape != layout.shape:
                    name = weight.source.file.name if isinstance(weight.source, StoredAt) else "The checkpoint"
                    require_fit(name, {key: tuple(weight.shape)}, {key: tuple(layout.shape)})
            elif (prefix := next((each for each in _prefixes_of(key) if each in self._custom), None)) is not None:
                self._prefixes[key] = prefix

    def adopt(self, given: Mapping[str, Tensor]) -> None:
        """After `expect`, for a load with `assign`: each slot takes the dtype and strides of its tensor, and no tie."""
        for key, (shape, _, _) in self._layouts.items():
            blank = torch.empty(shape, device="meta")
            if not given[key].is_contiguous():
                blank = torch.empty_like(given[key], device="meta")
            self._layouts[key] = _Layout(shape, blank.stride(), given[key].dtype)
            self._places[key].renew(given[key].dtype)
        for key, prefix in self._prefixes.items():
            self._custom[prefix].adopted[key.removeprefix(prefix)] = given[key].dtype
        self._exact_keys.update(given)

    def load(self, weights: PartWeights, device: torch.device | None, filling: Filling) -> None:
        """Like `write`. A layer that has no weights here is still loaded, as it is by torch."""
        self.write(weights, device, filling)
        for prefix in self._custom.keys() - set(self._prefixes.values()):
            self._custom[prefix].load({}, device, filling)

    def finish_loading(self, weights: PartWeights) -> tuple[list[str], list[str]]:
        """After the filling has run. Returns the missing and the unexpected keys, as `load_state_dict` does."""
        missing = [key for key in self._places if key not in weights]
        unexpected = [key for key in weights if key not in self._places and key not in self._prefixes]
        by_layer = self._by_layer(weights)
        for prefix, layer in list(self._custom.items()):
            missing += [prefix + key for key in layer.missing]
            unexpected += [prefix + key for key in layer.unexpected]
            keys = by_layer.get(prefix, {})
            if layer.replaces_tensors:
                self._exact_keys.update(prefix + key for key in keys if key not in layer.cast_keys)
            if layer.is_plain:
                self._make_plain(prefix, keys)
        self._layouts = {key: layout for key, layout in self._layouts.items() if not is_unused(key)}
        self._signature = self._signature_of(weights)
        return missing, unexpected

    def _make_plain(self, prefix: str, keys: Iterable[str]) -> None:
        places = places_of(self._custom.pop(prefix).layer)
        for key in keys:
            del self._prefixes[prefix + key]
            self._places[prefix + key], self._layouts[prefix + key] = places[key], _Layout.of(places[key].tensor)

    # Between its construction and a whole model

    def note_filled(self, design: Design | None) -> None:
        """Samples show whether the host converts the values. They are taken again only if it might now decide so."""
        tensors, known = self._plain_tensors(), self._unconverted_under
        self._filled_dtypes = {key: tensor.dtype for key, tensor in tensors.items()}
        self._samples = None if known and design and known.difference(design) is None else Samples(tensors)
        self._unconverted_under = None

    def settle(self, planned: PartWeights, conditions: Conditions) -> None:
        """Once the model is whole. Raises unless the part has just what a rehearsal says, or a plain cast of that."""
        samples, self._samples = self._samples, None
        if not self.fits(planned):
            raise NotReusableError("the web UI renames or adds weights while loading")
        tensors = self._plain_tensors()
        changed = next(iter(self.stale(planned)), None)
        for key, tensor in tensors.items():
            is_cast = tensor.dtype != (filled := self._filled_dtypes[key])
            if is_cast:
                self._layouts[key] = _Layout.of(tensor)
            is_rounded_twice = is_cast and filled != torch.float32
            if is_rounded_twice or tensor.shape != self._layouts[key].shape:
                changed = key
        if changed is None and samples is not None:
            changed = samples.first_changed(tensors)
        if changed is not None:
            raise NotReusableError(f"the web UI converts {changed} while loading")
        self._unconverted_under = conditions

    # Reuse

    @property
    def files(self) -> set[FileIdentity]:
        """Those whose weights it holds."""
        return {source[0] for source in self._sources.values() if isinstance(source, tuple)}

    @property
    def refilled_layers(self) -> list[nn.Module]:
        """Those whose tensors are of the host's own making."""
        return [custom.layer for custom in self._custom.values() if custom.replaces_tensors]

    def fits(self, weights: PartWeights) -> bool:
        """Whether the keys, the shapes and the quantisation of each tensor are the ones that it was built for."""
        return self._signature == self._signature_of(weights)

    def forget(self, file: FileIdentity | None = None) -> None:
        """It no longer counts as holding that file's weights, or any. One that will cast its weights forgets all."""
        can_keep = file and self.files - {file} and not any(layer.loose_keys for layer in self._custom.values())
        sources = self._sources.items() if can_keep else ()
        self._sources = {key: each for key, each in sources if isinstance(each, Tensor) or each[0] != file}

    def stale(self, weights: PartWeights) -> PartWeights:
        """Those that it does not hold, with all others of their layers."""
        keys = {key for key, weight in weights.items() if not _is_same(self._sources.get(key), _source_of(weight))}
        prefixes = {self._prefixes[key] for key in keys & self._prefixes.keys()}
        return {key: weight for key, weight in weights.items() if key in keys or self._prefixes.get(key) in prefixes}

    def needs_refill(self, keys: Collection[str]) -> bool:
        return any(self._custom[self._prefixes[key]].replaces_tensors for key in keys if key in self._prefixes)

    def tensors_at(self, keys: Collection[str] | None = None) -> Iterator[Tensor]:
        """Those that writing these keys, or all, would overwrite or replace."""
        keys = [*self._layouts, *self._prefixes] if keys is None else keys
        yield from (self._places[key].tensor for key in keys if key in self._layouts)
        for prefix in {self._prefixes[key] for key in keys if key in self._prefixes}:
            yield from (place.tensor for place in places_of(self._custom[prefix].layer).values())

    def nbytes(self, weights: PartWeights) -> int:
        """What it takes when it holds them."""
        layouts = ((torch.float32 if key in self._widened else each.dtype, each) for key, each in self._layouts.items())
        plain = sum(layout.shape.numel() * dtype.itemsize for dtype, layout in layouts)
        return plain + sum(self._custom[prefix].nbytes(own) for prefix, own in self._by_layer(weights).items())

    def write(self, weights: PartWeights, device: torch.device | None, filling: Filling) -> None:
        """Without a device, each tensor stays where it is."""
        assign = self._assigner()
        for key in self._distinct(weights):
            place, weight, (shape, strides, dtype) = self._places[key], weights[key], self._layouts[key]
            if key in self._widened and weight.dtype == dtype and weight.form is None:  # So that none is rounded.
                dtype = torch.float32
            tensor = place.tensor
            target = device or tensor.device
            if tensor.dtype != dtype or tensor.device != target or tensor.shape != shape:
                with _in_mode_of(tensor):
                    assign(tensor, ARENA.empty(shape, dtype, target, strides))
            filling.write(weight, place.tensor)
        for prefix, own in self._by_layer(weights).items():
            self._custom[prefix].load(own, device, filling)
        self._sources |= {key: _source_of(weight) for key, weight in weights.items()}

    def empty(self) -> None:
        """Frees its weights at once, whoever still holds the module. `write` then needs a device."""
        self.empty_slots()
        for layer in self._custom.values():
            layer.empty()
        self.forget()

    def empty_slots(self) -> None:
        assign = self._assigner()
        for tensor in self.tensors_at(self._distinct(self._layouts)):
            with _in_mode_of(tensor):
                assign(tensor, torch.empty(0, dtype=tensor.dtype))

    # Embeddings

    def note_widened(self, *, is_by_host: bool) -> None:
        """If it is the host that has cast some weights to fp32, they stay so, and are written so."""
        narrow = (key for key, layout in self._layouts.items() if is_by_host and layout.dtype != torch.float32)
        self._widened = {key for key in narrow if getattr(self._places[key].tensor, "dtype", None) == torch.float32}

    @property
    def widened(self) -> list[Tensor]:
        return list(self.tensors_at(self._widened))

    def narrow(self) -> None:
        """Back to the dtypes of a new part, which loses nothing."""
        assign = self._assigner()
        for key in self._distinct(self._widened):
            with _in_mode_of(tensor := self._places[key].tensor):
                assign(tensor, tensor.detach().to(self._layouts[key].dtype))

    def _distinct(self, keys: Collection[str]) -> list[str]:
        """Those of slots. Of tied weights' keys, the last counts."""
        found = {id(place.tensor): key for key, place in self._places.items() if key in keys and key in self._layouts}
        found.pop(id(None), None)  # An extension has removed those.
        return list(found.values())

    def _assigner(self) -> Callable[[Tensor, Tensor], None]:
        """It gives a tensor other storage, and looks for its ties only if the tensor itself must be replaced."""

        def assign(tensor: Tensor, data: Tensor) -> None:
            if not swap_storage(tensor, data):
                slots.update({} if slots else {id(slot.tensor): slot for slot in slots_of(self.module)})
                slots.get(id(tensor), Slot(tensor)).assign(data)  # An extension may have replaced its layer.

        slots: dict[int, Slot] = {}
        return assign

    def _plain_tensors(self) -> dict[str, Tensor]:
        return {key: self._places[key].tensor for key in self._layouts}

    def _by_layer(self, weights: PartWeights) -> dict[str, PartWeights]:
        layers: dict[str, PartWeights] = {}
        for key, weight in weights.items():
            if (prefix := self._prefixes.get(key)) is not None:
                layers.setdefault(prefix, {})[key.removeprefix(prefix)] = weight
        return layers

    def _signature_of(self, weights: PartWeights) -> object:
        return {
            key: (weight.shape, weight.form and weight.form.signature, key in self._exact_keys and weight.dtype)
            for key, weight in weights.items()
            if not is_unused(key)
        }


def _in_mode_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Entering a mode for each of a model's tensors costs as much as assigning them."""
    is_inference = tensor.is_inference()
    return nullcontext() if is_inference == torch.is_inference_mode_enabled() else torch.inference_mode(is_inference)


def _prefixes_of(key: str) -> Iterator[str]:
    while key:
        key = key.rpartition(".")[0]
        yield key and f"{key}."


def _source_of(weight: PlannedWeight) -> _Source:
    source = weight.source
    return source if isinstance(source, Tensor) else (source.file.identity, source.name, source.first_element)


def _is_same(held: _Source | None, wanted: _Source) -> bool:
    if isinstance(held, Tensor) and isinstance(wanted, Tensor):
        return held.dtype == wanted.dtype and held.size() == wanted.size() and same_bits(held, wanted)
    return isinstance(held, tuple) and isinstance(wanted, tuple) and held == wanted
