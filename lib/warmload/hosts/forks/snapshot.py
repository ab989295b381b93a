"""Attributes as they were, to be put back into the very objects that others still hold."""

import copy
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from torch import nn

from ..webui.structure import all_modules

_CONTAINERS = (dict, OrderedDict, list, set)
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}


class Snapshot:
    """The contents of some containers."""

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
            if type(value) in _CONTAINERS:
                self.add(value)

    def add_layers(self, module: nn.Module, except_for: Collection[nn.Module]) -> None:
        """The attributes and children of every layer, without their weights and hooks."""
        for layer in all_modules(module):
            if layer not in except_for:
                self.add(vars(layer), except_for=_TORCHS_OWN)
            if layer._modules:
                self.add(layer._modules)

    def restore(self) -> None:
        for container, saved, except_for in self._saved.values():
            if isinstance(container, list):
                container[:] = saved
            elif isinstance(container, set):
                container.clear()
                container |= saved
            else:
                for key in (container.keys() - saved.keys()).difference(except_for):
                    del container[key]
                container.update(saved)
