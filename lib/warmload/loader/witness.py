"""The measurements of a read that the verdicts go by."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats.header import Header
from ..timing.activity import Activity
from ..timing.report import Evidence
from ..transfer.sources import FileSource
from ..transfer.transfer import Destinations, Portion


def witness_read(evidence: Evidence, reading: Activity, source: FileSource) -> None:
    if reading.seconds > evidence.read_seconds:  # Of several files, the slowest names the storage.
        speed = reading.bytes / reading.seconds
        storage = source.storage.as_measured(speed, gains_from_overlap=source.gains_from_overlap)
        evidence.storage, evidence.storage_kind = storage.words, storage.kind
    elif evidence.read_bytes and source.is_in_ram:  # A second pass, from the page cache.
        return
    evidence.read_bytes += reading.bytes
    evidence.read_seconds += reading.seconds


def surplus_bytes(header: Header, destinations: Destinations) -> int:
    """What a file in half precision would not have had."""
    return sum(
        header.tensors[name].nbytes // 2
        for name, destination in destinations.items()
        if header.tensors[name].dtype == torch.float32 and _is_half_or_less(destination)
    )


def _is_half_or_less(destination: Tensor | Sequence[Portion]) -> bool:
    if isinstance(destination, Tensor):
        return destination.dtype.itemsize <= 2
    return all(_is_half_or_less(portion.tensor) for portion in destination)
