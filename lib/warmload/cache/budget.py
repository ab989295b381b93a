"""How much RAM the cache may hold."""

import math

from ..units import GIB
from .system import SystemMemory

AUTOMATIC = "Automatic"

_MIN_RESERVE_BYTES = 4 * GIB
_RESERVE_UNDER_CHOSEN_BUDGET = 1 * GIB


def cache_budget(memory: SystemMemory, held_bytes: int, cpu_weight_bytes: int, chosen_bytes: int | None = None) -> int:
    """`held_bytes` is what the cache has now, and `cpu_weight_bytes` the part of the model outside VRAM.

    A chosen budget may eat into the reserve, but it too gives way before the system would swap.
    """
    usable = memory.available + held_bytes - cpu_weight_bytes
    if chosen_bytes is not None:
        return max(0, min(chosen_bytes, usable - _RESERVE_UNDER_CHOSEN_BUDGET))
    return max(0, usable - max(_MIN_RESERVE_BYTES, memory.total // 4))


def parse_budget(setting: object) -> int | None:
    """Bytes from a number of gigabytes, or None for the automatic budget."""
    text = str(setting).strip().lower()
    if text in ("", "auto", AUTOMATIC.lower()):
        return None
    try:
        nbytes = float(text.removesuffix("gb").replace(",", ".")) * 1e9
    except ValueError:
        nbytes = math.nan
    if not 0 <= nbytes < math.inf:
        raise ValueError(f"The RAM budget {setting!r} is neither {AUTOMATIC} nor a number of gigabytes, such as 12.")
    return int(nbytes)
