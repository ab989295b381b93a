"""One checkpoint's weights in RAM."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..formats.contents import TEXT_ENCODER, part_of
from ..formats.weight_file import WeightFile
from ..system.identity import FileIdentity
from ..transfer.page_locks import is_page_locked
from ..transfer.spans import SPAN_BYTES, Span, plan_spans
from ..transfer.threads import CORES
from ..transfer.writers import TensorWrite, write_on_cpu
from .layout import Dtypes, can_serve, dtypes_of, layout_for
from .samples import agrees_with

BLOCK_BYTES = 16 * SPAN_BYTES  # A multiple, so that no span lies across two blocks.
_COPYING_THREADS = 8  # Pages that are not locked are copied ahead of the upload, and one core cannot fill the bus.
_LEAST_SHARE = 0.1  # Of a model that is kept in part.


def _are_of_encoder(names: Iterable[str]) -> bool:
    return all(part_of(name) == TEXT_ENCODER for name in names)


class Entry:
    """A file's tensors in the RAM cache, as a list of large blocks. No model ever shares their storage.

    It may be cut back at any time, also while it is filled. Loads therefore read from an `Excerpt`.
    """

    def __init__(self, file: WeightFile, wanted: Dtypes) -> None:
        self.file = file
        self.layout = layout = layout_for(file.header, wanted)  # The tensors that it has room for.
        self.nbytes = self.whole_bytes = sum(tensor.nbytes for tensor in layout.values())
        self.is_encoder_only = _are_of_encoder(layout) and not _are_of_encoder(file.header.tensors)
        self.blocks: list[Tensor] = []
        self.inherited: frozenset[str] = frozenset()  # Those that were in RAM before this filling.
        self.fresh_bytes = 0  # Of blocks that came from the system for this filling.
        self.users = 0
        self.readers = 0  # Those of the users that copy it into a model.
        self.last_used = 0
        self.is_filling = True
        self._whole_layout = layout
        self._due: dict[str, int] = {}  # The bytes of each tensor that this filling is to bring.
        self._arrived: list[tuple[str, int]] = []  # Readers only append, so they need no lock.

    @property
    def identity(self) -> FileIdentity:
        return self.file.identity

    @property
    def is_whole(self) -> bool:
        return self.nbytes == self.whole_bytes

    @property
    def untouched_bytes(self) -> int:
        """Fresh blocks come last, after the inherited and the recycled ones."""
        return min(self.fresh_bytes, self._unfilled().total())

    def each_block(self) -> Iterator[Tensor]:
        """Holds on to none that is cut off meanwhile."""
        index = 0
        while block := self.blocks[index : index + 1]:
            yield block.pop()
            index += 1

    def agrees_with(self, file: FileIdentity) -> bool:
        """It reads samples of the file. Only a web UI knows where a pickle has its values."""
        blocks = self.blocks  # Before the layout, which is cut back first.

        def read(start: int, nbytes: int) -> Tensor:
            index, offset = divmod(start, BLOCK_BYTES)
            first = blocks[index][offset : offset + nbytes]
            return first if len(first) == nbytes else torch.cat([first, blocks[index + 1][: nbytes - len(first)]])

        return self.file.header.is_in_file and agrees_with(file, self.file.header, self.layout, read)

    def names_that_serve(self, wanted: Dtypes) -> frozenset[str]:
        kept, stored = self.layout, self.file.header.tensors
        return frozenset(n for n, dtype in wanted.items() if n in kept and kept[n].dtype in (dtype, stored[n].dtype))

    def serves(self, wanted: Dtypes) -> bool:
        return can_serve(dtypes_of(self.layout), self.file.header, wanted)

    def can_inherit(self, part: "Entry") -> bool:
        return part._whole_layout == self._whole_layout

    def inherit(self, part: "Entry") -> None:
        """Takes over the blocks of an entry that was kept in part, if they are laid out as ours."""
        if self.can_inherit(part):
            self.blocks, self.inherited = part.blocks, frozenset(part.layout)

    def shrink(self, nbytes: int) -> list[Tensor]:
        """Keeps the first blocks that fit, or none if that is hardly worth it. Returns the others."""
        is_worthwhile = self.file.header.is_in_file and nbytes >= self.whole_bytes * _LEAST_SHARE
        count = nbytes // BLOCK_BYTES if is_worthwhile else 0
        self.fresh_bytes = max(0, self.fresh_bytes - max(0, self.nbytes - count * BLOCK_BYTES))
        self.nbytes = min(self.nbytes, count * BLOCK_BYTES)
        self.layout = {name: tensor for name, tensor in self.layout.items() if tensor.end <= self.nbytes}
        self.inherited = self.inherited.intersection(self.layout)
        self._due = {name: nbytes for name, nbytes in self._due.items() if name in self.layout}
        self.blocks, freed = self.blocks[:count], self.blocks[count:]
        return freed

    def begin_filling(self) -> None:
        self._arrived = []
        self._due = {name: tensor.nbytes for name, tensor in self.layout.items() if name not in self.inherited}

    def keep_what_is_filled(self) -> None:
        starts = [self.layout[name].start for name in self._unfilled()]
        if starts:
            self.shrink(min(starts))

    def end_filling(self) -> None:
        self.is_filling, self._due, self._arrived = False, {}, []

    def _unfilled(self) -> Counter[str]:
        arrived: Counter[str] = Counter()
        for name, nbytes in self._arrived:
            arrived[name] += nbytes
        return Counter(self._due) - arrived

    def store(self, span: Span, raw: Tensor) -> None:
        """Keeps the pieces of a span that was read from the file."""
        blocks = self.blocks  # Before the layout, which is cut back first.
        for piece in span.pieces:
            dtype, kept = piece.tensor.dtype, self.layout.get(piece.tensor.name)
            if kept is None or kept.name not in self._due:
                continue
            position = kept.start + piece.first_element * kept.dtype.itemsize
            rest = raw[piece.start - span.start : piece.end - span.start]
            while rest.numel():
                index, offset = divmod(position, BLOCK_BYTES)
                count = min(rest.numel() // dtype.itemsize, (BLOCK_BYTES - offset) // kept.dtype.itemsize)
                room = blocks[index][offset : offset + count * kept.dtype.itemsize].view(kept.dtype)
                write_on_cpu(TensorWrite(room, 0, rest[: count * dtype.itemsize], dtype))
                position += count * kept.dtype.itemsize
                rest = rest[count * dtype.itemsize :]
            self._arrived.append((kept.name, (piece.end - piece.start) // dtype.itemsize * kept.dtype.itemsize))


class Excerpt:
    """Some tensors of an entry, as the source of one stream. They outlast the entry's being cut back."""

    depth = max(2, min(_COPYING_THREADS, CORES))
    is_in_ram = True

    def __init__(self, entry: Entry, names: Iterable[str]) -> None:
        self._tensors = [entry.layout[name] for name in names]
        ranges = (range(t.start // BLOCK_BYTES, (t.end - 1) // BLOCK_BYTES + 1) for t in self._tensors if t.nbytes)
        self._blocks = {index: entry.blocks[index] for indexes in ranges for index in indexes}
        self._spans_left: Counter[int] = Counter()  # Of each block.
        self._lock = threading.Lock()

    @property
    def blocks(self) -> list[Tensor]:
        return list(self._blocks.values())

    @property
    def is_page_locked(self) -> bool:
        return all(map(is_page_locked, self.blocks))

    def spans(self, *, is_read_by_gpu: bool, lets_go: bool) -> list[Span]:
        """If it `lets_go` of each block once that is copied, a model can grow into the RAM that the cache gives up."""
        span_bytes = BLOCK_BYTES if is_read_by_gpu else min(2 * SPAN_BYTES, BLOCK_BYTES)  # As many as a buffer holds.
        spans = plan_spans(self._tensors, span_bytes=span_bytes)
        self._spans_left = Counter(span.start // BLOCK_BYTES for span in spans if lets_go)
        return spans

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        index, offset = divmod(span.start, BLOCK_BYTES)
        with self._lock:
            self._spans_left[index] -= 1
            block = self._blocks[index] if self._spans_left[index] else self._blocks.pop(index)
        return block[offset : offset + span.nbytes]

    def close(self) -> None:
        self._blocks.clear()
