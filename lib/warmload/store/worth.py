"""The wait that a byte in RAM saves, by which add-ons take their places among the checkpoints."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

Key = TypeVar("Key")

HARD_DISK_SPEED = 150e6  # Assumed where slow storage has not been measured.

_FAST_SPEED = 2.5e9
_HALF_LIFE_SECONDS = 7 * 24 * 3600


def decayed(reads: float, age_seconds: float) -> float:
    return float(reads * 0.5 ** (max(0, age_seconds) / _HALF_LIFE_SECONDS))


def worth_of(reads: float, speed: float) -> float:
    """A speed of 0 stands for fast storage."""
    return reads / (speed or _FAST_SPEED)


def interleaved(models: Iterable[tuple[set[Key], float]], add_ons: Mapping[Key, float]) -> Iterator[set[Key]]:
    """The models keep their order. Each add-on comes before the first one that is worth less."""
    waiting = sorted(add_ons, key=add_ons.__getitem__)
    for files, worth in models:
        while waiting and add_ons[waiting[-1]] > worth:
            yield {waiting.pop()}
        yield files
    yield from ({key} for key in reversed(waiting))
