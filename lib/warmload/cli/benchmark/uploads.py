"""How fast weights reach a device."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ...common.units import MIB
from ...transfer.devices import make_writer
from ...transfer.sources import TensorSource
from ...transfer.spans import header_for, plan_spans
from ...transfer.stream import Stream
from ...transfer.transfer import Transfer

_BYTES = 256 * MIB  # It has to fit beside a running web UI.
_RUNS = 3


def measure_uploads(device: torch.device, nbytes: int = _BYTES) -> dict[str, float]:
    """Bytes a second, by the way taken."""
    values = torch.ones(nbytes // 2, dtype=torch.float16)
    target = torch.empty(values.shape, dtype=values.dtype, device=device)
    spans = plan_spans(header_for({"": values}).tensors.values())
    ways: dict[str, Callable[[], object]] = {
        "Warmload": lambda: Stream(TensorSource({"": values}), spans, Transfer({"": target}, make_writer)).run(),
        "plain copy": lambda: target.copy_(values),
    }
    if device.type == "cuda" and (pinned := _pinned(values)) is not None:
        ways["plain copy from pinned RAM"] = lambda: target.copy_(pinned)
    return {name: nbytes / _median_seconds(upload, target) for name, upload in ways.items()}


def _pinned(values: Tensor) -> Tensor | None:
    try:
        return values.pin_memory()
    except RuntimeError:
        return None


def _median_seconds(upload: Callable[[], object], target: Tensor) -> float:
    seconds = []
    for _ in range(1 + _RUNS):  # The first also allocates.
        began = time.perf_counter()
        upload()
        target[-1:].cpu()  # Waits for the device, whatever its kind.
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])
