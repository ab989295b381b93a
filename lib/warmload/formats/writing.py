"""Laying out a safetensors file. The safetensors library can only write what is in RAM all at once."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .dtypes import FORMAT_DTYPES
from .header import LENGTH_BYTES, StoredTensor

DATA_ALIGNMENT = 4096  # What direct reads need.

_CODES = {getattr(torch, name, None): code for code, (_, name) in FORMAT_DTYPES.items()}


def encode_header(layout: Iterable[StoredTensor], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the data. The layout counts from the data's start."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    for tensor in layout:
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":  # torch counts a pair of values as one element.
            shape[-1] *= 2
        entries[tensor.name] = {"dtype": code, "shape": shape, "data_offsets": [tensor.start, tensor.end]}
    text = json.dumps(entries, separators=(",", ":")).encode("ascii")
    text += b" " * (-(LENGTH_BYTES + len(text)) % DATA_ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
