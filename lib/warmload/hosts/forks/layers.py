"""Where the values of a state dict go in a module: straight into its slots, or to layers that load themselves."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import NoneType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ...common.units import MIB
from ...formats.dtypes import is_castable
from ...system.arena import ARENA
from ..webui.structure import all_modules, loose_weights
from .filling import Filling
from .gguf import adopting_bytes
from .placeholders import PartWeights, PlannedWeight, StoredAt
from .samples import Samples

PLAIN_TYPES = (Tensor, nn.Parameter)

_ABSENT = object()
_CAST_KEYS = ("weight", "bias")
_SMALL_BYTES = 1 * MIB
_DEVICE_NOTE = "_initial_device"


class Place(NamedTuple):
    """Where a layer keeps one parameter or buffer."""

    table: dict[str, Any]
    attribute: str

    @property
    def tensor(self) -> Tensor:
        """None once an extension has removed it, after which the model is only taken apart."""
        return cast(Tensor, self.table.get(self.attribute))

    def renew(self, dtype: torch.dtype) -> None:
        """Gives it an empty tensor of its own, in RAM."""
        self.table[self.attribute] = _as_kind_of(self.tensor, torch.empty(0, dtype=dtype))


def partition(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, "Place | CustomLayer"]]:
    """Each key that torch's own loading would copy into, and the prefix of each layer that does otherwise."""
    if _loads_itself(module):
        yield prefix, CustomLayer(module)
        return
    yield from _own_places(module, prefix)
    for name, child in module._modules.items():
        if child is not None:
            yield from partition(child, f"{prefix}{name}.")


def places_of(module: nn.Module) -> dict[str, Place]:
    layers = module.named_modules(remove_duplicate=False)
    return {key: place for name, layer in layers for key, place in _own_places(layer, name and f"{name}.")}


def _own_places(layer: nn.Module, prefix: str) -> Iterator[tuple[str, Place]]:
    table: dict[str, Any]
    for table in (layer._parameters, layer._buffers):
        for attribute, tensor in table.items():
            if tensor is not None and attribute not in layer._non_persistent_buffers_set:
                yield prefix + attribute, Place(table, attribute)


def _loads_itself(layer: nn.Module) -> bool:
    kind = type(layer)
    return (
        kind._load_from_state_dict is not nn.Module._load_from_state_dict
        or kind.set_extra_state is not nn.Module.set_extra_state
        or "_load_from_state_dict" in vars(layer)
        or bool(layer._load_state_dict_pre_hooks or layer._load_state_dict_post_hooks)
    )


class CustomLayer:
    """A layer with loading code of its own, which adopts, wraps or unpacks what it is given.

    It gets real tensors that already lie on their device, so that it need not copy them. What its loading has changed
    can be undone, after which it takes other weights just as a new layer would.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.is_plain = False  # It ended up with a plain cast of each weight under the same key, and nothing else.
        self.cast_keys: list[str] = []  # Those whose stored dtype makes no difference to it.
        self.loose_keys: list[str] = []  # Mere attributes, until a cast at first use makes parameters of them.
        self.adopted: dict[str, torch.dtype] = {}  # The dtype of each weight that it gets with `assign`.
        self._own = {  # The tensors that its constructor made, for its loading to copy into.
            key: (place, place.tensor.shape, place.tensor.dtype)
            for key, place in places_of(layer).items()
            if type(place.tensor) in PLAIN_TYPES
        }
        self._undo: list[tuple[dict[str, Any], str, Any]] | None = None

    @property
    def replaces_tensors(self) -> bool:
        return bool(self._undo)

    def nbytes(self, weights: PartWeights) -> int:
        dtype = self._casts_to(weights)
        shapes = ((w.form.storage_shape if w.form else w.shape, dtype or w.dtype) for w in weights.values())
        return sum(shape.numel() * each.itemsize for shape, each in shapes)

    def load(self, weights: PartWeights, device: torch.device | None, filling: Filling) -> None:
        """Its own loading runs as a step of `filling`. Without a device, it stays where it is."""
        device, spare = device or self._device(), self._reset()
        if "weight" in weights and type(packed := self.layer._parameters.get("weight")) not in (*PLAIN_TYPES, NoneType):
            spare += _inner_tensors(packed)  # Of a loaded layer that the host loads over.
            self.layer._parameters["weight"] = None
        self._move(weights.keys(), device)
        dtype = self._casts_to(weights)
        self.cast_keys = [key for key in weights if dtype is not None and key in _CAST_KEYS]
        storages = [tensor.untyped_storage() for tensor in spare if tensor.is_cpu and device.type == "cpu"]
        dtypes = dict.fromkeys(self.cast_keys, dtype) | self.adopted
        values = {key: _value_for(each, dtypes.get(key), device, storages, filling) for key, each in weights.items()}
        filling.then(adopting_bytes([weight.form for weight in weights.values()])(partial(self._load, values)))

    def empty(self) -> None:
        self._reset()
        for place, _, _ in self._own.values():
            place.table[place.attribute] = _without_values(place.tensor)

    def _device(self) -> torch.device:
        """Until they are loaded, Neo's GGUF layers have a note of it, and Forge's keep a small parameter there."""
        if isinstance(note := vars(self.layer).get("dummy"), dict):
            return torch.device(note["device"] or "cpu")
        devices = (tensor.device for tensor in self.layer.parameters() if not tensor.is_meta)
        return torch.device(vars(self.layer).get(_DEVICE_NOTE) or next(devices, "cpu"))

    def _reset(self) -> list[Tensor]:
        """Makes it as it was before its loading. Returns the tensors that it has let go of."""
        held = [table.get(name) for table, name, _ in self._undo or ()]
        for table, name, before in self._undo or ():
            if before is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = before
        return [inner for tensor in held if isinstance(tensor, Tensor) for inner in _inner_tensors(tensor)]

    def _move(self, keys: Collection[str], device: torch.device) -> None:
        if isinstance(note := vars(self.layer).get("dummy"), dict):
            note["device"] = device
        if _DEVICE_NOTE in vars(self.layer):
            vars(self.layer)[_DEVICE_NOTE] = device
        for key, (place, shape, dtype) in self._own.items():
            if (tensor := place.tensor).is_meta:
                continue
            if tensor.shape != shape and key not in keys:  # No file fills it, and Neo would have given it zeros.
                place.table[place.attribute] = _as_kind_of(tensor, torch.zeros(shape, dtype=dtype, device=device))
            elif tensor.shape != shape or (key in keys and (tensor.device, tensor.dtype) != (device, dtype)):
                blank = ARENA.empty(shape, dtype, torch.device("meta") if self.adopted else device)
                place.table[place.attribute] = _as_kind_of(tensor, blank)
            elif tensor.device != device or tensor.dtype != dtype:
                place.table[place.attribute] = _as_kind_of(tensor, tensor.detach().to(device, dtype))

    def _casts_to(self, weights: PartWeights) -> torch.dtype | None:
        """The dtype that Forge's and Neo's linear layers cast unquantised weights to."""
        if self.adopted or any(w.form is not None or not is_castable(w.dtype) for w in weights.values()):
            return None
        if (dummy := self.layer._parameters.get("dummy")) is not None:
            return dummy.dtype if weights.keys() <= {*_CAST_KEYS, "scale_weight"} else None
        dtype: torch.dtype | None = vars(self.layer).get("factory_kwargs", {}).get("dtype")
        return dtype if weights.keys() <= set(_CAST_KEYS) else None

    def _load(self, values: Mapping[str, Callable[[], Tensor]]) -> None:
        given = {key: value() for key, value in values.items()}
        may_be_plain = self._undo is None and all(type(tensor) in PLAIN_TYPES for tensor in given.values())
        samples = Samples(given) if may_be_plain else None
        tables = [t for layer in all_modules(self.layer) for t in (vars(layer), layer._parameters, layer._buffers)]
        earlier = [dict(table) for table in tables]
        self.missing, self.unexpected = nn.Module.load_state_dict(
            self.layer, given, strict=False, assign=bool(self.adopted)
        )
        self._undo = [
            (table, name, _without_values(before.get(name, _ABSENT)))
            for table, before in zip(tables, earlier, strict=True)
            for name in before.keys() | table.keys()
            if before.get(name, _ABSENT) is not table.get(name, _ABSENT)
        ]
        self.loose_keys = list(loose_weights(self.layer))
        self._undo += [(self.layer._parameters, key, _ABSENT) for key in self.loose_keys]
        held = {key: place.tensor for key, place in places_of(self.layer).items()}
        if any(key in held and held[key].dtype != given[key].dtype for key in self.cast_keys):
            raise NotImplementedError(f"{type(self.layer).__name__} casts its weights to another dtype than it notes")
        if samples is not None:
            self.is_plain = self._holds_just(given, held) and samples.first_changed(held) is None

    def _holds_just(self, given: Mapping[str, Tensor], held: Mapping[str, Tensor]) -> bool:
        if not all(type(held.get(key)) in PLAIN_TYPES and held[key].shape == given[key].shape for key in given):
            return False
        taken = {id(held[key]) for key in given}
        return all(name not in table or id(table[name]) in taken for table, name, _ in self._undo or ())


def _value_for(
    weight: PlannedWeight, dtype: torch.dtype | None, device: torch.device, storages: list[Any], filling: Filling
) -> Callable[[], Tensor]:
    source, form = weight.source, weight.form
    if weight.is_text:
        device = torch.device("cpu")
    if not isinstance(source, StoredAt) or (form is not None and form.wrapper is None):
        value = filling.value_of(weight)
        return lambda: _as_kind_of(tensor := value(), tensor.to(device=device, dtype=dtype or tensor.dtype))
    if form is None:
        tensor = _allocate(weight.shape, dtype or weight.dtype, device, storages)
        filling.read(source, tensor)
        return lambda: tensor
    stored = source.file.load.header.tensors[source.name]
    raw = _allocate(torch.Size(stored.shape), stored.dtype, device, storages)
    filling.read(source, raw)
    return partial(form.wrap, raw)


def _allocate(shape: torch.Size, dtype: torch.dtype, device: torch.device, storages: list[Any]) -> Tensor:
    """The first touch of fresh RAM costs more than the copy into it."""
    for index, storage in enumerate(storages):
        if storage.nbytes() == shape.numel() * dtype.itemsize:
            return torch.empty(0, dtype=dtype).set_(storages.pop(index)).view(shape)
    return ARENA.empty(shape, dtype, device)


def _inner_tensors(tensor: Any) -> list[Tensor]:
    """Neo's quantised tensors are shells around others."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [tensor]


def _without_values(value: Any) -> Any:
    is_dropped = type(value) in PLAIN_TYPES and (value.is_meta or value.numel() * value.element_size() > _SMALL_BYTES)
    return _as_kind_of(value, torch.empty(0, dtype=value.dtype)) if is_dropped else value


def _as_kind_of(example: Tensor, tensor: Tensor) -> Tensor:
    is_plain_parameter = type(example) is nn.Parameter and not isinstance(tensor, nn.Parameter)
    return nn.Parameter(tensor, example.requires_grad) if is_plain_parameter else tensor
