"""How much RAM the cache may hold."""

from ..common.errors import quoted
from ..common.typed import parse_gigabytes
from ..common.units import GIB, MIB, format_bytes
from ..system.memory import SystemMemory

AUTOMATIC = "Automatic"

_LEAST_RESERVE_BYTES = 1 * GIB
_MOST_RESERVE_BYTES = 10 * GIB
_JITTER_BYTES = 256 * MIB  # Available RAM wavers, and a model that just fits should stay whole.


def cache_budget(
    memory: SystemMemory, held_bytes: int = 0, incoming_bytes: int = 0, chosen_bytes: int | None = None
) -> int:
    """`held_bytes` is what the cache has now, and `incoming_bytes` what the web UI is about to put into RAM.

    Weights that lie in RAM already are missing from what is available.
    """
    spare = memory.available - incoming_bytes - _reserve(memory, chosen_bytes)
    usable = held_bytes if -_JITTER_BYTES <= spare < 0 else held_bytes + spare
    return max(0, usable if chosen_bytes is None else min(chosen_bytes, usable))


def is_under_pressure(memory: SystemMemory, chosen_bytes: int | None) -> bool:
    return memory.available < _reserve(memory, chosen_bytes) - _JITTER_BYTES


def explain_budget(memory: SystemMemory, held_bytes: int, incoming_bytes: int, chosen_bytes: int | None) -> str:
    """Why `cache_budget` gives what it does."""
    if chosen_bytes == cache_budget(memory, held_bytes, incoming_bytes, chosen_bytes):
        return "It is the number in Settings."
    opening = "It is automatic"
    if chosen_bytes is not None:
        opening = f"Settings allows {format_bytes(chosen_bytes)}, but RAM is short"
    terms = [memory.availability]
    if held_bytes:
        terms.append(f"plus {format_bytes(held_bytes)} already held")
    if incoming_bytes:
        terms.append(f"less {format_bytes(incoming_bytes)} for weights on their way into RAM")
    return f"{opening}: {', '.join(terms)}, less a reserve of {format_bytes(_reserve(memory, chosen_bytes))}."


def _reserve(memory: SystemMemory, chosen_bytes: int | None) -> int:
    tenth = min(_MOST_RESERVE_BYTES, memory.total // 10)
    return max(_LEAST_RESERVE_BYTES, tenth if chosen_bytes is None else 0)


def parse_budget(setting: object) -> int | None:
    """Bytes from a number of gigabytes, or None for the automatic budget."""
    text = str(setting).strip().lower()
    if text in ("", "auto", AUTOMATIC.lower()):
        return None
    if (nbytes := parse_gigabytes(text, subject := f"The RAM budget {quoted(setting)}")) is None:
        raise ValueError(f"{subject} is neither {AUTOMATIC} nor a number of gigabytes, such as 12.")
    return nbytes
