"""The ways in which a sample can reach its device: each of the loader's transfer paths, and safetensors."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

import safetensors
import torch
from torch import Tensor

from ..common.errors import is_out_of_memory
from ..loader.load import Load
from ..store.ram import RamStore
from ..system.drives import SSD
from ..timing.recorder import Recorder
from ..transfer.cuda import Gpu
from ..transfer.devices import make_writer, upload_method
from ..transfer.pacing import DIRECT
from ..transfer.page_locks import is_page_locked, lock, unlock
from ..transfer.sources import FileSource
from ..transfer.spans import plan_spans
from ..transfer.stream import Stream
from ..transfer.transfer import Transfer
from ..transfer.writers import PlainWriter, Writer
from .findings import SkippedError
from .memory import can_map, gpu_of
from .sample import Sample

Tensors = dict[str, Tensor]


class _DirectSource(FileSource):
    """Reads past the page cache from the first span on, however slow the drive is."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample.file.identity, sample.tensors[-1].end)
        self._pacer.depth, self._pacer.direct = DIRECT if self.storage.kind == SSD else 1, True


def load(sample: Sample, tensors: Tensors, store: RamStore | None = None) -> str:
    """As a web UI does. Says where the bytes came from."""
    recorder = Recorder(sample.file.name, sample.before_each_read)
    Load(sample.file.identity, recorder, store, file_format=sample.file.format).fill(tensors)
    return recorder.source


def load_buffered(sample: Sample, tensors: Tensors, writer: Callable[[torch.device], Writer] = make_writer) -> None:
    _stream(sample, FileSource(sample.file.identity, sample.tensors[-1].end, allow_direct=False), tensors, writer)


def load_direct(sample: Sample, tensors: Tensors) -> None:
    _stream(sample, source := _DirectSource(sample), tensors, make_writer)
    if not source.is_direct:
        raise SkippedError("This file system refuses direct reads, so loads do without them.")


def load_by_plain_copies(sample: Sample, tensors: Tensors) -> None:
    load_buffered(sample, tensors, lambda device: PlainWriter())


def load_with_safetensors(sample: Sample, tensors: Tensors) -> None:
    """As a stock web UI does: it maps the file, and copies each tensor."""
    if not can_map(sample.file.identity.size):
        raise SkippedError("Windows' commit limit has no room for safetensors to map this file.")
    try:
        with safetensors.safe_open(sample.path, "pt") as file:  # type: ignore[no-untyped-call]
            for name in sorted(tensors):
                sample.before_each_read()
                tensors[name].copy_(file.get_tensor(name))
    except (safetensors.SafetensorError, OSError) as error:  # Some mounts refuse a mapping.
        if is_out_of_memory(error):
            raise
        raise SkippedError("safetensors cannot open this file.") from error


@contextmanager
def cached_in_ram(sample: Sample, *, is_locked: bool) -> Iterator[Callable[[Sample, Tensors], None]]:
    """Fills a cache of its own, apart from the user's, and gives what loads from there."""

    def load_warm(sample: Sample, tensors: Tensors) -> None:
        if load(sample, tensors, store) != "ram":
            raise SkippedError("The system gave no RAM for the cache.")

    if is_locked:
        _require_locking(sample.device)
    store = RamStore(sample.nbytes)
    store.may_pin = False
    try:
        load(sample, tensors := sample.blank(), store)
        sample.verify(tensors)
        del tensors
        with page_locked(list(store.blocks()), sample.device) if is_locked else nullcontext():
            yield load_warm
    finally:
        store.clear()


@contextmanager
def page_locked(blocks: list[Tensor], device: torch.device) -> Iterator[None]:
    """Also where the user's warm models have taken all that the cache may lock."""
    gpu, nbytes = _require_locking(device), sum(map(len, blocks))
    try:
        with ThreadPoolExecutor(1, thread_name_prefix="warmload-lock") as pool:  # A refusal would fail this thread.
            pool.submit(lock, blocks, gpu, lambda: False, nbytes).result()
        if not all(map(is_page_locked, blocks)):
            raise SkippedError("The system refused to lock pages, so loads do without that.")
        yield
    finally:
        unlock(blocks)


def _require_locking(device: torch.device) -> Gpu:
    if (gpu := gpu_of(device)) is None or not upload_method(device).asynchronous:
        raise SkippedError("Pages are locked only for a GPU that takes asynchronous uploads.")
    return gpu


def _stream(sample: Sample, source: FileSource, tensors: Tensors, writer: Callable[[torch.device], Writer]) -> None:
    with closing(source):
        stream = Stream(source, plan_spans(sample.tensors), Transfer(tensors, writer))
        stream.run(before_each_read=sample.before_each_read)
    sample.file.identity.require_unchanged()
