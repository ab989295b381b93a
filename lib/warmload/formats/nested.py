"""The nested dicts of tensors that pickles hold, as the flat tables that the cache and staged copies take."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(unpacked: object) -> dict[str, Tensor]:
    """Each under the JSON of its keys."""
    return {json.dumps(keys, default=str): leaf for keys, leaf in _leaves(unpacked, ()) if isinstance(leaf, Tensor)}


def is_just_tensors(unpacked: object) -> bool:
    """Whether `nested` gives back the same: plain tensors in RAM, none tied to another, under keys that are text."""
    leaves = list(_leaves(unpacked, ()))
    if not all(keys and all(type(key) is str for key in keys) and _is_plain(leaf) for keys, leaf in leaves):
        return False
    filled = [leaf.data_ptr() for _, leaf in leaves if leaf.numel()]
    return len(set(filled)) == len(filled)


def nested(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for name, tensor in tensors.items():
        *parents, key = json.loads(name)
        table = root
        for parent in parents:
            table = table.setdefault(parent, {})
        table[key] = tensor
    return root


def _leaves(value: Any, keys: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, (*keys, key))
    else:
        yield keys, value


def _is_plain(leaf: object) -> bool:
    return type(leaf) is Tensor and leaf.is_cpu and leaf.layout == torch.strided and leaf.is_contiguous()
