"""Wrapping a host's functions in a way that survives other extensions doing the same."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]
Wrapper = tuple[Any, str, Function]  # An owner, the name of its function, and our handler.

_ABSENT = object()


@dataclass
class _Patch:
    """One wrapped function. Without a handler, the wrapper only passes calls on."""

    original: Function
    wrapper: Function
    handler: Function | None


class Patches:
    """The functions that we have wrapped.

    A wrapper that another extension has since wrapped cannot be removed without removing theirs.
    It stays as a pass-through instead, and the next `wrap` revives it, so none is ever doubled.
    """

    def __init__(self) -> None:
        self._patches: dict[tuple[Any, str], _Patch] = {}
        self._replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}  # What was there, and our value.

    def wrap(self, owner: Any, name: str, handler: Function) -> None:
        """`handler` is called with the original function, followed by the call's own arguments."""
        current = getattr(owner, name)
        existing = self._patches.get((owner, name))
        if existing is not None and current is not existing.original:
            existing.handler = handler
            return

        @functools.wraps(current)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return current(*args, **kwargs) if patch.handler is None else patch.handler(current, *args, **kwargs)

        if existing is not None:
            existing.handler = None
        patch = self._patches[owner, name] = _Patch(current, wrapper, handler)
        setattr(owner, name, wrapper)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute of a class or module until `undo`. It need not have had one."""
        current = vars(owner).get(name, _ABSENT)
        before, ours = self._replaced.get((owner, name), (current, current))
        self._replaced[owner, name] = (before if current is ours else current, value)
        setattr(owner, name, value)

    def undo(self) -> None:
        for (owner, name), (before, ours) in self._replaced.items():
            if vars(owner).get(name) is not ours:
                continue
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
        self._replaced.clear()
        for (owner, name), patch in list(self._patches.items()):
            patch.handler = None
            if getattr(owner, name) is patch.wrapper:
                setattr(owner, name, patch.original)
                del self._patches[owner, name]

    def is_replaced_by_others(self, module: Any, name: str, defined_in: Any = None) -> bool:
        """Whether a call to a module's function passes through code that is neither the host's nor ours."""
        function = getattr(module, name)
        patch = self._patches.get((module, name))
        if patch is not None and function is patch.wrapper:
            function = patch.original
        while _is_decorated_by_torch(function):
            function = function.__wrapped__
        return getattr(function, "__globals__", None) is not vars(defined_in or module)


def _is_decorated_by_torch(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("torch.") and hasattr(function, "__wrapped__")


@contextmanager
def wrapped(owner: Any, name: str, handler: Function) -> Iterator[None]:
    """For the calls of this thread. Any other gets the original."""

    def in_this_thread(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    patches, thread = Patches(), threading.get_ident()
    patches.wrap(owner, name, in_this_thread)
    try:
        yield
    finally:
        patches.undo()
