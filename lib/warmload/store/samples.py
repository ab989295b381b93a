"""Whether a copy's values agree with a file, judged by a few of them."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..formats.header import Header, StoredTensor
from ..system.files import open_for_reading, read_at
from ..system.identity import SHARD_STRIDE, FileIdentity

_SAMPLED_TENSORS = 16
_SAMPLED_ELEMENTS = 1024


def agrees_with(
    file: FileIdentity, header: Header, kept: Mapping[str, StoredTensor], read_copy: Callable[[int, int], Tensor]
) -> bool:
    """`read_copy` gives the bytes at an offset into the layout that is `kept`."""

    def is_same(name: str) -> bool:
        stored = header.tensors[name]
        start, nbytes = _middle_of(stored)
        original = read_bytes(file.files[start // SHARD_STRIDE].path, start % SHARD_STRIDE, nbytes).view(stored.dtype)
        return torch.equal(original.to(kept[name].dtype).view(torch.uint8), read_copy(*_middle_of(kept[name])))

    names = [name for name, tensor in kept.items() if tensor.nbytes]
    return all(map(is_same, names[:: max(1, -(-len(names) // _SAMPLED_TENSORS))]))


def read_bytes(path: Path, offset: int, nbytes: int) -> Tensor:
    raw = bytearray(nbytes)
    with open_for_reading(path) as file:
        read_at(file, path, offset, memoryview(raw))
    return torch.frombuffer(raw, dtype=torch.uint8)


def _middle_of(tensor: StoredTensor) -> tuple[int, int]:
    width = tensor.dtype.itemsize
    elements = tensor.nbytes // width
    count = min(elements, _SAMPLED_ELEMENTS)
    return tensor.start + (elements - count) // 2 * width, count * width
