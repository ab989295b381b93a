"""Sizes and durations, as constants and as text."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def format_bytes(count: float) -> str:
    for unit, size, digits in (("GB", 1e9, 2), ("MB", 1e6, 0), ("kB", 1e3, 0)):
        if count >= size:
            return f"{count / size:.{digits}f} {unit}"
    return f"{count:.0f} bytes"


def format_speed(count: int, seconds: float) -> str:
    return f"{format_bytes(count / seconds)}/s" if count and seconds > 0 else ""


def format_seconds(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
