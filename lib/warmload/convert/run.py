"""One conversion: each batch is assembled while the one before it is written."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from ..system.files import write_all
from ..system.identity import SHARD_STRIDE
from ..system.raw import allocate, as_memoryview
from ..transfer.sources import FileSource
from .assembly import assemble, batches_of, is_in_range
from .companions import FindVae, require_free_companions, vae_beside, write_companions
from .output import new_file, require_room_for
from .plan import ConversionPlan


class _OutOfRangeError(Exception):
    """The header that is already written promises a precision that these tensors cannot take."""

    def __init__(self, names: list[str]) -> None:
        self.names = names


def convert(
    plan: ConversionPlan,
    output: Path,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
    before_each_read: Callable[[], None] = lambda: None,
    find_vae: FindVae = vae_beside,
) -> ConversionPlan:
    """Writes strictly in sequence, and returns what it wrote.

    Few models have a tensor that cannot be cast, so those are read twice, rather than every model.
    """
    require_free_companions(plan.source.file.path, output, find_vae)
    while True:
        require_room_for(output, plan.size)
        try:
            with new_file(output) as file:
                _write(plan, file, on_progress, before_each_read)
                # First, so that the model is never without them.
                write_companions(plan.source.file.path, output, find_vae)
        except _OutOfRangeError as error:
            plan = plan.keeping(error.names)
        else:
            return plan


def _write(
    plan: ConversionPlan,
    file: io.FileIO,
    on_progress: Callable[[int, int], object],
    before_each_read: Callable[[], None],
) -> None:
    model, size = plan.source.file, plan.size
    batches = list(batches_of(plan))
    sizes = [sum(block.nbytes for block in batch) for batch in batches]
    buffers = [allocate(max(sizes)) for _ in sizes[:2]]
    peaks: dict[str, float] = {}
    done = len(plan.header)
    with (
        closing(FileSource(model, len(model.files) * SHARD_STRIDE)) as source,
        ThreadPoolExecutor(1, thread_name_prefix="warmload-convert") as writer,
    ):
        writing = writer.submit(write_all, file, memoryview(plan.header))
        for turn, (batch, nbytes) in enumerate(zip(batches, sizes, strict=True)):
            room = buffers[turn % 2][:nbytes]
            for name, peak in assemble(batch, room, source, before_each_read):
                peaks[name] = max(peak, peaks.get(name, 0))
            writing.result()
            writing = writer.submit(write_all, file, as_memoryview(room))
            done += nbytes
            on_progress(done, size)
        writing.result()
    source.require_one_version()
    if names := [name for name, peak in peaks.items() if peak and not is_in_range(peak, plan.dtypes[name])]:
        raise _OutOfRangeError(names)
