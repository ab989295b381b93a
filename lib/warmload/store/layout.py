"""Which precision the RAM cache and a staged copy keep of each tensor, and which loads that serves."""

from collections.abc import Iterable, Mapping

import torch

from ..formats.header import Header, StoredTensor
from ..transfer.spans import pack

Dtypes = Mapping[str, torch.dtype]  # By the names of tensors.


def as_stored(header: Header, names: Iterable[str]) -> Dtypes:
    return {name: header.tensors[name].dtype for name in names}


def dtypes_of(layout: Mapping[str, StoredTensor]) -> Dtypes:
    return {name: tensor.dtype for name, tensor in layout.items()}


def layout_for(header: Header, wanted: Dtypes) -> dict[str, StoredTensor]:
    """Keeps the file's own values, narrowed only where the destination would narrow them anyway."""

    def kept_dtype(tensor: StoredTensor) -> torch.dtype:
        dtype = wanted[tensor.name]
        floats = dtype.is_floating_point and tensor.dtype.is_floating_point and not header.gguf
        return dtype if floats and dtype.itemsize < tensor.dtype.itemsize else tensor.dtype

    kept = (tensor for tensor in header.tensors.values() if tensor.name in wanted)
    return pack((tensor.name, kept_dtype(tensor), tensor.shape) for tensor in kept)


def can_serve(kept: Dtypes, header: Header, wanted: Dtypes) -> bool:
    """Whether a load from what is kept would give the very bits that a load from the file gives."""
    return all(kept.get(name) in (dtype, header.tensors[name].dtype) for name, dtype in wanted.items())


def widened(kept: Dtypes, wanted: Dtypes, header: Header) -> Dtypes:
    """What serves both."""
    differing = [name for name, dtype in wanted.items() if kept.get(name, dtype) != dtype]
    return {**kept, **wanted, **as_stored(header, differing)}
