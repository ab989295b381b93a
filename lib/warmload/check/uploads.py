"""How fast weights reach a device."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from ..system.raw import allocate
from ..transfer.devices import make_writer
from ..transfer.sources import TensorSource
from ..transfer.spans import header_for, plan_spans
from ..transfer.stream import Stream
from ..transfer.transfer import Transfer
from .findings import FailedError, SkippedError
from .loads import page_locked

_RUNS = 3
_FINITE_HALVES = 0x7C00
_COMPARED_VALUES = 1 << 23  # At a time, so that no second copy takes RAM.


def measure_uploads(device: torch.device, nbytes: int, before_each_read: Callable[[], None]) -> dict[str, float]:
    """Bytes a second, by the way taken."""
    block = allocate(nbytes - nbytes % 2)  # torch would keep the pages of `pin_memory` locked for good.
    values = block.view(torch.float16)
    block.view(torch.int16).random_(_FINITE_HALVES, generator=torch.Generator())  # The host's seed must not move.
    target = torch.empty(values.shape, dtype=values.dtype, device=device)
    spans = plan_spans(header_for({"": values}).tensors.values())

    def stream() -> None:
        transfer = Transfer({"": target}, make_writer)
        Stream(TensorSource({"": values}), spans, transfer).run(before_each_read=before_each_read)

    def speed_of(upload: Callable[[], object]) -> float:
        seconds = []
        target.zero_()
        for _ in range(1 + _RUNS):  # The first also allocates.
            before_each_read()
            began = time.perf_counter()
            upload()
            target[-1:].cpu()  # Waits for the device, whatever its kind.
            seconds.append(time.perf_counter() - began)
        pairs = zip(target.split(_COMPARED_VALUES), values.split(_COMPARED_VALUES), strict=True)
        if not all(torch.equal(arrived.cpu(), sent) for arrived, sent in pairs):
            raise FailedError("An upload arrived with wrong bytes.")
        return len(block) / statistics.median(seconds[1:])

    speeds = {"Warmload": speed_of(stream), "plain copy": speed_of(lambda: target.copy_(values))}
    with suppress(SkippedError), page_locked([block], device):
        speeds["plain copy from pinned RAM"] = speed_of(lambda: target.copy_(values))
    return speeds
