"""The memory facts that the cache's budget rests on, and how much of a GPU the check may take."""

import sys
from contextlib import suppress

import psutil
import torch

from ..common.units import GIB, MIB, format_bytes
from ..store.locking import NEARLY_FULL_BYTES
from ..system import memory
from ..transfer import devices
from ..transfer.cuda import Gpu
from ..transfer.page_locks import locked_bytes

_UNKNOWN_VRAM_BYTES = 256 * MIB  # For a device that does not tell what is free.


def memory_facts(device: torch.device) -> dict[str, str]:
    ram = psutil.virtual_memory()
    facts = {"Physical RAM": _share(ram.available, ram.total)}
    if limits := [limit for limit in memory.cgroup_limits() if limit.total < ram.total]:
        tightest = min(limits, key=lambda limit: limit.available)
        facts["Container's limit"] = _share(tightest.available, tightest.total)
    if sys.platform == "win32":
        commit = memory.measure_commit()
        facts["Commit limit"] = _share(commit.available, commit.limit)
        facts["Paging file"] = f"{format_bytes(commit.paging_files)}, and can grow by {format_bytes(commit.growth)}"
    if (gpu := gpu_of(device)) is not None:
        with suppress(RuntimeError):  # The checks will say what is wrong with it.
            facts["VRAM"] = _share(*gpu.runtime.mem_get_info(device))
        facts["Page-locked RAM"] = format_bytes(locked_bytes())
    return facts


def gpu_of(device: torch.device) -> Gpu | None:
    runtime = devices.cuda_runtime(device)
    return None if runtime is None else Gpu(device, runtime)


def spare_vram(device: torch.device) -> int:
    """Half of what is free, and never so much that the cache would unlock its pages for good."""
    if (gpu := gpu_of(device)) is None:
        return _UNKNOWN_VRAM_BYTES
    free = gpu.free_bytes()
    return (free - NEARLY_FULL_BYTES if free > NEARLY_FULL_BYTES else free) // 2


def free_vram(device: torch.device) -> None:
    """torch would keep what the check has let go of."""
    if device.type in ("cuda", "mps", "xpu"):
        with suppress(RuntimeError):  # After a fault, CUDA repeats its error.
            getattr(torch, device.type).empty_cache()


def can_map(nbytes: int) -> bool:
    """safetensors maps a whole file twice, and Windows charges each mapping to its commit limit.

    torch crashes if one is refused, so a paging file that has yet to grow does not count.
    """
    if sys.platform == "win32":
        return memory.measure_commit().available > 2 * nbytes + GIB
    return True


def _share(available: int, total: int) -> str:
    return f"{format_bytes(available)} of {format_bytes(total)} available"
