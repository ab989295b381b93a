"""One checkpoint's weights in RAM."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..checkpoint.header import Header, StoredTensor
from ..checkpoint.identity import FileIdentity
from ..loading.pinning import is_pinned
from ..loading.plan import SPAN_BYTES, Span, pack, plan_spans
from ..loading.sources import RAM_DEPTH
from ..loading.writers import Part, write_on_cpu

BLOCK_BYTES = 16 * SPAN_BYTES  # A multiple, so that no span lies across two blocks.

Wanted = Mapping[str, torch.dtype]  # Each tensor's name, and the dtype of its destination.


def layout_for(header: Header, wanted: Wanted) -> dict[str, StoredTensor]:
    """Keeps the file's own values, narrowed only where the destination would narrow them anyway."""

    def kept_dtype(tensor: StoredTensor) -> torch.dtype:
        dtype = wanted[tensor.name]
        floats = dtype.is_floating_point and tensor.dtype.is_floating_point
        return dtype if floats and dtype.itemsize < tensor.dtype.itemsize else tensor.dtype

    kept = (tensor for tensor in header.tensors.values() if tensor.name in wanted)
    return pack((tensor.name, kept_dtype(tensor), tensor.shape) for tensor in kept)


class Entry:
    """A Source for warm loads. Its blocks are private: no model ever shares their storage."""

    depth = RAM_DEPTH
    is_in_ram = True

    def __init__(self, file: FileIdentity, header: Header, layout: dict[str, StoredTensor]) -> None:
        self.file = file
        self.header = header
        self.layout = layout
        self.nbytes = sum(tensor.nbytes for tensor in layout.values())
        self.blocks: list[Tensor] = []
        self.users = 0
        self.usable = False  # False while it fills, and again once it is outdated.

    @property
    def is_pinned(self) -> bool:
        return all(map(is_pinned, self.blocks))

    def serves(self, wanted: Wanted) -> bool:
        """Whether a load from here would give the very bits that a load from the file gives."""
        return all(
            name in self.layout and self.layout[name].dtype in (dtype, self.header.tensors[name].dtype)
            for name, dtype in wanted.items()
        )

    def plan(self, names: Iterable[str], *, must_fit_buffers: bool) -> list[Span]:
        tensors = (self.layout[name] for name in names)
        return plan_spans(tensors, span_bytes=SPAN_BYTES if must_fit_buffers else BLOCK_BYTES)

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        index, offset = divmod(span.start, BLOCK_BYTES)
        return self.blocks[index][offset : offset + span.nbytes]

    def store(self, span: Span, raw: Tensor) -> None:
        """Keeps the pieces of a span that was read from the file."""
        for piece in span.pieces:
            dtype, kept = piece.tensor.dtype, self.layout[piece.tensor.name]
            position = kept.start + piece.first_element * kept.dtype.itemsize
            rest = raw[piece.start - span.start : piece.end - span.start]
            while rest.numel():
                index, offset = divmod(position, BLOCK_BYTES)
                count = min(rest.numel() // dtype.itemsize, (BLOCK_BYTES - offset) // kept.dtype.itemsize)
                room = self.blocks[index][offset : offset + count * kept.dtype.itemsize].view(kept.dtype)
                write_on_cpu(Part(room, 0, rest[: count * dtype.itemsize], dtype))
                position += count * kept.dtype.itemsize
                rest = rest[count * dtype.itemsize :]


class PinnedBlocks:
    """An entry as a Source for a card that reads it directly. More threads would only contend for Python."""

    depth = 1
    is_in_ram = True

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        return self._entry.fetch(span, buffer)
