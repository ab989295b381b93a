"""How much RAM the cache may hold."""

from ..common.units import GIB, format_bytes, parse_gigabytes
from ..system.memory import SystemMemory

AUTOMATIC = "Automatic"

_MIN_RESERVE_BYTES = 4 * GIB
_RESERVE_UNDER_CHOSEN_BUDGET = 1 * GIB


def cache_budget(memory: SystemMemory, held_bytes: int, cpu_weight_bytes: int, chosen_bytes: int | None = None) -> int:
    """`held_bytes` is what the cache has now, and `cpu_weight_bytes` the part of the model outside VRAM.

    A chosen budget may eat into the reserve, but it too gives way before the system would swap.
    """
    usable = memory.available + held_bytes - cpu_weight_bytes - _reserve(memory, chosen_bytes)
    return max(0, usable if chosen_bytes is None else min(chosen_bytes, usable))


def explain_budget(memory: SystemMemory, held_bytes: int, cpu_weight_bytes: int, chosen_bytes: int | None) -> str:
    """Why `cache_budget` gives what it does."""
    if chosen_bytes == cache_budget(memory, held_bytes, cpu_weight_bytes, chosen_bytes):
        return "It is the number in Settings."
    opening = "It is automatic"
    if chosen_bytes is not None:
        opening = f"Settings allows {format_bytes(chosen_bytes)}, but RAM is short"
    terms = [memory.availability]
    if held_bytes:
        terms.append(f"plus {format_bytes(held_bytes)} already held")
    if cpu_weight_bytes:
        terms.append(f"less {format_bytes(cpu_weight_bytes)} for weights outside VRAM")
    return f"{opening}: {', '.join(terms)}, less a reserve of {format_bytes(_reserve(memory, chosen_bytes))}."


def _reserve(memory: SystemMemory, chosen_bytes: int | None) -> int:
    return max(_MIN_RESERVE_BYTES, memory.total // 4) if chosen_bytes is None else _RESERVE_UNDER_CHOSEN_BUDGET


def parse_budget(setting: object) -> int | None:
    """Bytes from a number of gigabytes, or None for the automatic budget."""
    text = str(setting).strip().lower()
    if text in ("", "auto", AUTOMATIC.lower()):
        return None
    if (nbytes := parse_gigabytes(text)) is None:
        raise ValueError(f"The RAM budget {setting!r} is neither {AUTOMATIC} nor a number of gigabytes, such as 12.")
    return nbytes
