"""What a load is compared with."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ...common.units import MIB
from ...formats.header import StoredTensor
from ...system.files import open_for_reading, read_at
from ...system.identity import SHARD_STRIDE
from ...system.raw import allocate, as_memoryview

_READ_BYTES = 8 * MIB


class PlainRead:
    """Reads files, or `only` the blocks with those tensors, and does nothing with them: their storage's limit."""

    def __init__(
        self, paths: Sequence[Path], threads: int, *, direct: bool, only: Iterable[StoredTensor] | None = None
    ) -> None:
        self._sizes = {path: path.stat().st_size for path in paths}
        self._offsets = {path: list(range(0, size, _READ_BYTES)) for path, size in self._sizes.items()}
        if only is not None:
            blocks = {at for each in only for at in range(each.start - each.start % _READ_BYTES, each.end, _READ_BYTES)}
            for shard, offsets in enumerate(self._offsets.values()):
                offsets[:] = [offset for offset in offsets if shard * SHARD_STRIDE + offset in blocks]
        self._direct = direct
        self._buffers = [allocate(_READ_BYTES, for_direct_reads=True).zero_() for _ in range(threads)]

    def __call__(self) -> None:
        offsets = {path: iter(each) for path, each in self._offsets.items()}

        def read(buffer: Tensor) -> None:
            view = as_memoryview(buffer)
            for path, size in self._sizes.items():
                with open_for_reading(path, direct=self._direct) as file:
                    for offset in offsets[path]:
                        read_at(file, path, offset, view, at_least=min(_READ_BYTES, size - offset))

        with ThreadPoolExecutor(len(self._buffers)) as pool:
            list(pool.map(read, self._buffers))


def copy_tensors(sources: Mapping[str, Tensor], destinations: Mapping[str, Tensor]) -> None:
    for name, destination in destinations.items():
        destination.copy_(sources[name], non_blocking=destination.is_cuda and sources[name].is_pinned())


def safetensors_refusal(paths: Sequence[Path]) -> str | None:
    try:
        for path in paths:
            safetensors.safe_open(path, "pt")  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        return str(error)
    return None


def load_with_safetensors(paths: Sequence[Path], destinations: Mapping[str, Tensor]) -> None:
    """What a stock web UI does: map the file, then copy each tensor into the model."""
    stored = {name: tensor for path in paths for name, tensor in safetensors.torch.load_file(path).items()}
    copy_tensors(stored, destinations)
