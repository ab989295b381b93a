"""Noticing that an extension or a patch has changed a model's layers, which a new model would not show."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from torch import Size, Tensor, nn

_WEB_UI = "modules"
_TOKEN_MERGING = "tomesd"  # A1111 applies and removes it by itself.


class Structure:
    """The layers and their types, the parameters' shapes, and foreign hooks. A1111's hijack changes none of them."""

    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[int, type] = {}
        self._parameters: dict[tuple[int, str], tuple[Size, bool]] = {}
        self._hooks: set[int] = set()
        self._forwards: set[int] = set()
        for module in all_modules(model):
            own_type: type = type(module)
            kind, may_be_wrapper = _classify(own_type)
            weights = module._parameters | loose if (loose := loose_weights(module)) else module._parameters
            if weights or not may_be_wrapper:
                self._layers[id(module)] = kind
            for name, held in weights.items():
                if held is not None:
                    self._parameters[id(module), name] = (held.shape, _is_packed(type(held)))
            if module._forward_pre_hooks or module._forward_hooks:
                hooks = (*module._forward_pre_hooks.items(), *module._forward_hooks.items())
                self._hooks.update(key for key, hook in hooks if _package_of(hook) not in (_WEB_UI, _TOKEN_MERGING))
            if "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward:
                self._forwards.add(id(module))

    def is_altered(self, model: nn.Module, *, by_forwards_too: bool = False) -> bool:
        """A replaced `forward` counts only in a host whose own switch would discard it."""
        now = Structure(model)
        return (
            now._layers != self._layers
            or now._parameters != self._parameters
            or not now._hooks <= self._hooks
            or (by_forwards_too and not now._forwards <= self._forwards)
        )


def loose_weights(layer: nn.Module) -> dict[str, Tensor]:
    """Those that are no parameters, as in Neo's GGUF layers when they are given plain tensors."""
    own = vars(layer)
    if "weight" not in own and "bias" not in own:
        return {}
    return {name: own[name] for name in ("weight", "bias") if type(own.get(name)) is Tensor}


def all_modules(model: nn.Module) -> Iterator[nn.Module]:
    """`model.modules()` at a fraction of the cost, which matters in a switch of a tenth of a second."""
    waiting = [model]
    while waiting:
        module = waiting.pop()
        yield module
        if module._modules:
            waiting += [child for child in module._modules.values() if child is not None]


def all_parameters(model: nn.Module, *, buffers_too: bool = False) -> Iterable[Tensor]:
    """Likewise for `model.parameters()`."""
    layers = list(all_modules(model))
    tables = [layer._parameters for layer in layers] + [layer._buffers for layer in layers if buffers_too]
    return {id(tensor): tensor for table in tables for tensor in table.values() if tensor is not None}.values()


def bytes_by_device(model: nn.Module) -> dict[str, int]:
    """Of its parameters, by the type of their device."""
    nbytes: dict[str, int] = {}
    for weight in all_parameters(model):
        kind = weight.device.type
        nbytes[kind] = nbytes.get(kind, 0) + weight.numel() * weight.element_size()
    return nbytes


@lru_cache(maxsize=256)
def _classify(kind: type) -> tuple[type, bool]:
    """A layer's type beneath token merging, and whether it may be one of the wrappers that the hijack inserts."""
    kind = next(base for base in kind.__mro__ if _package_of(base) != _TOKEN_MERGING)
    return kind, kind is nn.Module or _package_of(kind) == _WEB_UI


@lru_cache(maxsize=256)
def _is_packed(kind: type) -> bool:
    """Quantised, under its former dtype."""
    return hasattr(kind, "__tensor_flatten__")


def _package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]
