"""All that a host's decisions in a build depend on, beside the values of the weights."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from modules import shared

from ..patches import Function, wrapped
from .design import Design


class Conditions(NamedTuple):
    """The traits of a build's design, and the settings that it has read."""

    traits: dict[str, object]
    options: Mapping[str, Any]

    def difference(self, design: Design) -> str | None:
        """What would be otherwise, if that design were built now. It follows "because"."""
        for trait in design.traits | self.traits:
            if self.traits.get(trait) != design.traits.get(trait):
                return f"the {trait} differs from the previous one's"
        option = changed_option(self.options)
        return option and f"the setting {option} has changed"


@contextmanager
def noting_options(options: dict[str, Any]) -> Iterator[None]:
    """Notes each setting that this thread reads, since a change to it calls for a new model."""

    def note(original: Function, opts: Any, name: str) -> Any:
        value = original(opts, name)
        if name in opts.data_labels:
            options[name] = copy.deepcopy(value)
        return value

    with wrapped(type(shared.opts), "__getattr__", note):
        yield


def changed_option(options: Mapping[str, Any]) -> str | None:
    return next((name for name, value in options.items() if getattr(shared.opts, name, None) != value), None)
