"""Raw host memory: allocating it and copying it."""

import contextlib
import ctypes
import mmap
import sys
import threading

import torch
from torch import Tensor

PAGE_BYTES = 4096  # Also the alignment that direct reads need.

_AnyBytes = ctypes.c_ubyte * (1 << 30)  # One type for every length: ctypes builds each anew.
_per_thread = threading.local()


def allocate(nbytes: int, *, for_direct_reads: bool = False) -> Tensor:
    """Page-aligned bytes straight from the system, which gets them back when the last view dies."""
    try:
        if sys.platform == "win32":
            block = mmap.mmap(-1, nbytes)
        else:
            block = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    except OSError as error:
        raise MemoryError(f"The system refused {nbytes} bytes of RAM: {error}") from error
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Huge pages make the first touch several times cheaper.
            block.madvise(mmap.MADV_HUGEPAGE)
        if for_direct_reads:
            with contextlib.suppress(OSError):  # A fork in mid-read could take the pages being filled.
                block.madvise(mmap.MADV_DONTFORK)
    with torch.inference_mode(False):  # The block may be written again under another mode.
        return torch.frombuffer(block, dtype=torch.uint8)


def as_memoryview(raw: Tensor) -> memoryview:
    return raw.numpy().data


def memory_at(address: int, nbytes: int) -> memoryview:
    """The caller keeps the memory's owner alive."""
    return memoryview(_AnyBytes.from_address(address)).cast("B")[:nbytes]


def copy_bytes(address: int, raw: Tensor) -> None:
    # Unlike Tensor.copy_, this starts no thread pool in each of our own threads.
    ctypes.memmove(address, raw.data_ptr(), raw.numel())


def is_aligned(raw: Tensor, dtype: torch.dtype) -> bool:
    return not (raw.storage_offset() % dtype.itemsize or raw.data_ptr() % dtype.itemsize)


def as_values(raw: Tensor, dtype: torch.dtype) -> Tensor:
    """Host bytes as elements of `dtype`, until this thread's next call. torch demands an alignment that files lack."""
    if not is_aligned(raw, dtype):
        if len(getattr(_per_thread, "aligned", ())) < raw.numel():  # Fresh memory costs more than the copy.
            _per_thread.aligned = allocate(raw.numel())
        copy_bytes(_per_thread.aligned.data_ptr(), raw)
        raw = _per_thread.aligned[: raw.numel()]
    return raw.view(dtype)


def flat_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
