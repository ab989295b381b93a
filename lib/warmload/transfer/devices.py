"""Which writer each device gets."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..common.errors import is_out_of_memory
from .cuda import CudaWriter
from .selfcheck import FP8_CASES, USUAL_CASES, Cases, find_fault
from .writers import CpuWriter, PlainWriter, Writer


@dataclass(frozen=True)
class Route:
    """How weights reach one device, and why."""

    asynchronous: bool
    explanation: str
    failed_check: bool = False
    casts_to_fp8: bool = True


_PASSED = "asynchronous upload, self-check passed"
_UNCHECKED = Route(False, "plain copy, because there was no memory for the self-check")
_routes: dict[torch.device, Route] = {}
_lock = threading.Lock()


def cuda_runtime(device: torch.device) -> Any:
    """The streams-and-events API of a device, or None. ROCm builds of torch call theirs CUDA too."""
    return torch.cuda if device.type == "cuda" else None


def make_writer(device: torch.device) -> Writer:
    if device.type == "cpu":
        return CpuWriter()
    route = route_to(device)
    return CudaWriter(device, cuda_runtime(device), route.casts_to_fp8) if route.asynchronous else PlainWriter()


def route_to(device: torch.device) -> Route:
    """Decided on the first use of a device, by a self-check where the fast path could apply."""
    with _lock:
        if device not in _routes and (route := _choose_route(device)) is not None:
            _routes[device] = route
        return _routes.get(device, _UNCHECKED)


def known_routes() -> dict[torch.device, Route]:
    return dict(_routes)


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        return torch.device("xpu")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _choose_route(device: torch.device) -> Route | None:
    """None if memory ran out, which says nothing about the GPU."""
    runtime = cuda_runtime(device)
    if runtime is None:
        return Route(False, "plain copy")
    if "[ZLUDA]" in runtime.get_device_name(device):
        return Route(False, "plain copy, because ZLUDA's asynchronous copies are unreliable")
    try:
        if fault := _fault_in(USUAL_CASES, device, runtime):
            why = f"plain copy, because the self-check of fast uploads failed ({fault})"
            return Route(False, why, failed_check=True)
        if fault := _fault_in(FP8_CASES, device, runtime):
            return Route(True, f"{_PASSED}, but the CPU casts to fp8 ({fault})", casts_to_fp8=False)
    except MemoryError:
        return None
    return Route(True, _PASSED)


def _fault_in(cases: Cases, device: torch.device, runtime: Any) -> str | None:
    try:
        return find_fault(device, partial(CudaWriter, runtime=runtime), cases)
    except Exception as error:
        if is_out_of_memory(error):  # Only torch's own allocator raises OutOfMemoryError. The driver does not.
            raise MemoryError from error
        return f"{type(error).__name__}: {error}"
