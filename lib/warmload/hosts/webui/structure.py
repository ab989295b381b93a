"""Noticing that an extension has changed a model's layers, which a new model would not show."""

from collections.abc import Iterator

from torch import nn

_HARMLESS_HOOK_PACKAGES = ("modules", "tomesd")


class Structure:
    """Where the parameters live, and the foreign hooks. Neither changes when A1111 hijacks the model."""

    def __init__(self, model: nn.Module) -> None:
        self._places: set[tuple[int, str]] = set()
        self._hooks: set[int] = set()
        self._forwards: set[int] = set()
        for module in _all_modules(model):
            self._places.update((id(module), name) for name, held in module._parameters.items() if held is not None)
            for table in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in table.items():
                    if str(getattr(hook, "__module__", "")).partition(".")[0] not in _HARMLESS_HOOK_PACKAGES:
                        self._hooks.add(key)
            if "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward:
                self._forwards.add(id(module))

    def is_altered(self, model: nn.Module, *, by_forwards_too: bool = False) -> bool:
        """A replaced `forward` counts only in a host whose own switch would discard it."""
        now = Structure(model)
        has_new_forwards = by_forwards_too and not now._forwards <= self._forwards
        return now._places != self._places or not now._hooks <= self._hooks or has_new_forwards


def _all_modules(model: nn.Module) -> Iterator[nn.Module]:
    """`model.modules()` at a fraction of the cost, which matters in a switch of a tenth of a second."""
    waiting = [model]
    while waiting:
        module = waiting.pop()
        yield module
        waiting += [child for child in module._modules.values() if child is not None]
