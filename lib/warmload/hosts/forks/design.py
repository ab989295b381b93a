"""What a host would build from a selection, learnt by rehearsing its load."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...system.identity import FileIdentity
from .placeholders import NeedsValuesError, Origin, Placeholder

# Some files have these and some do not. No image depends on them.
_UNUSED_ENDINGS = ("position_ids", "logit_scale")
_UNUSED_BEGINNINGS = ("loss.", "model_ema.")


class Weight(NamedTuple):
    """Its values lie in a file, or the host has worked them out."""

    shape: torch.Size
    dtype: torch.dtype
    source: Origin | Tensor


Part = dict[str, Weight]


class Design:
    """`traits` holds all else that construction depends on, each under the words that a user is told."""

    def __init__(self, parts: Mapping[str, Mapping[str, Any]], traits: dict[str, object]) -> None:
        self.parts = {
            name: {key: _weight(value) for key, value in state_dict.items() if not is_unused(key)}
            for name, state_dict in parts.items()
            if state_dict
        }
        shapes = {name: {key: weight.shape for key, weight in part.items()} for name, part in self.parts.items()}
        self.traits = traits | {"set of layers": shapes}

    def file_of(self, part: str) -> FileIdentity | None:
        """The file that all of a part's stored weights lie in, if there is just one."""
        origins = (weight.source for weight in self.parts[part].values() if isinstance(weight.source, Origin))
        files = {origin.file for origin in origins}
        return files.pop().identity if len(files) == 1 else None

    def main_dtypes(self) -> dict[str, tuple[torch.dtype, torch.dtype]]:
        """Each part's commonest dtype. Hosts count either tensors or elements."""
        dtypes = {}
        for name, part in self.parts.items():
            elements: Counter[torch.dtype] = Counter()
            for weight in part.values():
                elements[weight.dtype] += weight.shape.numel()
            tensors = Counter(weight.dtype for weight in part.values())
            dtypes[name] = (tensors.most_common(1)[0][0], elements.most_common(1)[0][0])
        return dtypes


def is_unused(key: str) -> bool:
    return key.endswith(_UNUSED_ENDINGS) or key.startswith(_UNUSED_BEGINNINGS)


def _weight(value: Any) -> Weight:
    if isinstance(value, Placeholder):
        if value.values_read is None:
            return Weight(value.blank.shape, value.blank.dtype, value.origin)
        value = value.values_read
    if not isinstance(value, Tensor):
        raise NeedsValuesError
    return Weight(value.shape, value.dtype, value)
