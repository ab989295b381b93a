"""Replays long days of switches, and gives the share that would be warm: with the forecast, with LRU and at best.

PYTHONPATH=lib python benchmarks/forecast.py

All models have one size, and each pause is long enough to read one. No file is read.
"""

import statistics
import sys
from collections.abc import Callable, Sequence

from day_plans import sequence
from warmload.store.forecast import is_browsing, likely_order

_DAYS = {"favourites": 8, "rotation": 8, "grid": 4, "browsing": 60}  # With the models of each.
_SWITCHES, _STRAYS, _SEEDS = 100, 0.2, 10

Policy = Callable[[Sequence[int], int], tuple[list[int], bool]]  # The order after a load, and whether it reads ahead.


def _forecast(day: Sequence[int], loads: int) -> tuple[list[int], bool]:
    return likely_order(day[:loads]), not is_browsing(day[:loads])


def _lru(day: Sequence[int], loads: int) -> tuple[list[int], bool]:
    return list(dict.fromkeys(reversed(day[:loads]))), False


def _best(day: Sequence[int], loads: int) -> tuple[list[int], bool]:
    """It knows the future, but like the others only of models that have been loaded."""
    seen = day[:loads]
    return list(dict.fromkeys([*(model for model in day[loads:] if model in seen), *seen])), True


def replay(day: Sequence[int], room: int, policy: Policy) -> tuple[float, float]:
    """The share of warm switches, and the files read for each switch."""
    cached, warm, reads = set[int](), 0, 0
    for loads, model in enumerate(day, 1):
        warm += model in cached
        order, reads_ahead = policy(day, loads)
        wanted = {model, *order[:reads_ahead]}
        reads += len(wanted - cached)
        cached = set(sorted(cached | wanted, key=order.index)[:room])
    return warm / len(day), reads / len(day)


def main() -> int:
    is_behind = False
    print("| Day | Room for | Forecast | LRU | Best | Files read per switch, forecast and LRU |")
    for name, models in _DAYS.items():
        days = [sequence(name, models, _SWITCHES, seed=seed, strays=_STRAYS) for seed in range(_SEEDS)]
        for room in (1, 3):
            results = ([replay(day, room, policy) for day in days] for policy in (_forecast, _lru, _best))
            ours, lru, best = ([statistics.mean(values) for values in zip(*each, strict=True)] for each in results)
            print(f"| {name} | {room} | {ours[0]:.0%} | {lru[0]:.0%} | {best[0]:.0%} | {ours[1]:.2f}, {lru[1]:.2f} |")
            is_behind |= ours[0] < lru[0]
    return int(is_behind)


if __name__ == "__main__":
    sys.exit(main())
