"""Seeded days of use, as plain data. Models are numbered from 0, and pauses are those of a user of SDXL."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

# The fewest models that each day needs, and the most that it comes back to.
DAYS = {
    "favourites": (2, 2),
    "rotation": (3, 4),
    "grid": (3, 4),
    "browsing": (3, 1),
    "family": (2, 4),
    "restart": (2, 2),
}
SDXL_BYTES = 6.94e9

# Medians. A pause also stands for the sampling of full-sized images, which a replay does not draw.
_WORK_SECONDS = 75
_GLANCE_SECONDS = 40
_REST_SECONDS = 60
_BACK_TO_FAVOURITE = 0.3


@dataclass(frozen=True)
class Select:
    model: int


@dataclass(frozen=True)
class Generate:
    images: int


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Grid:
    """An X/Y/Z plot with one image of each model. The selected model stays selected."""

    models: tuple[int, ...]


@dataclass(frozen=True)
class Restart:
    rest_seconds: float  # Not a Pause, which a replay may skip: stock loads its selected model meanwhile.


Step = Select | Generate | Pause | Grid | Restart


def plan(day: str, models: int, switches: int, *, seed: int = 0, scale: float = 1, strays: float = 0) -> list[Step]:
    """`switches` counts the first load. Browsing ends early when no new file is left.

    `scale` is the models' size over SDXL's. `strays` is the share of visits that go to any model, against the habit.
    """
    fewest, most = DAYS[day]
    if models < fewest:
        raise ValueError(f"The day '{day}' needs {fewest} models.")
    chance, regulars = random.Random(f"{day} {seed}"), tuple(range(min(models, most)))

    def pause(median: float) -> Pause:
        return Pause(round(scale * median * min(3, max(1 / 3, chance.lognormvariate(0, 0.5))), 1))

    steps: list[Step] = []
    if day == "grid":
        steps += [Select(0), Generate(3)]
        for _ in range(max(1, round((switches - 1) / len(regulars)))):
            steps += [pause(_WORK_SECONDS), Grid(regulars), Generate(2)]
        return steps
    habit = _browsing(models, chance) if day == "browsing" else cycle(regulars)
    for visit, model in enumerate(islice(_straying(habit, models, strays, chance), switches)):
        if day == "restart" and visit == max(2, switches // 2):
            steps.append(Restart(round(scale * _REST_SECONDS, 1)))
        elif visit:
            steps.append(pause(_GLANCE_SECONDS if day == "browsing" else _WORK_SECONDS))
        steps += [Select(model), Generate(chance.randint(2, 3))]
    return steps


def models_in(steps: list[Step]) -> list[int]:
    """The models in the order of their use, without immediate repeats."""
    used: list[int] = []
    selected = 0
    for step in steps:
        if isinstance(step, Select):
            selected = step.model
        for model in step.models if isinstance(step, Grid) else [selected]:
            if used[-1:] != [model]:
                used.append(model)
    return used


def sequence(day: str, models: int, switches: int, *, seed: int = 0, strays: float = 0) -> list[int]:
    return models_in(plan(day, models, switches, seed=seed, strays=strays))


def _browsing(models: int, chance: random.Random) -> Iterator[int]:
    yield 0
    for new in range(1, models):
        yield new
        if chance.random() < _BACK_TO_FAVOURITE:
            yield 0


def _straying(habit: Iterator[int], models: int, share: float, chance: random.Random) -> Iterator[int]:
    last = None
    for model in habit:
        others = [other for other in range(models) if other not in (last, model)] if share else []
        if others and last is not None and chance.random() < share:
            yield chance.choice(others)
        yield (last := model)
