"""What a host tells the panel about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Status:
    warm: tuple[tuple[str, int], ...]  # Each file's name and its bytes in RAM.
    budget_bytes: int
    budget_is_automatic: bool
    devices: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
