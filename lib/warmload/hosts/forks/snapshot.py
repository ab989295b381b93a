"""Putting attributes back as they were, in the very objects that others still hold."""

import copy
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

_CONTAINERS = (dict, OrderedDict, list, set)


class Snapshot:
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
