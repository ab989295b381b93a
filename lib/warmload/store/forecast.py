"""Which models come next, judged by what has followed the latest one before, and how lately."""

from collections.abc import Collection, Hashable, Sequence
from itertools import groupby
from typing import TypeVar

Model = TypeVar("Model", bound=Hashable)

REMEMBERED_LOADS = 200

_RECENCY = 0.85  # What is left of a load's weight after each later load.
_HABIT = 0.7  # What is left of a succession's weight after each later load of the same model.
_HABIT_WEIGHT = 2
_FAIR_CHANCE = 0.3  # Of the likeliest model's.
_LOOK_AHEAD = 16
_BROWSING_LOADS = 4


def likely_order(history: Sequence[Model]) -> list[Model]:
    """Each model of `history`, which has the oldest load first, in the order in which they will likely be needed.

    It follows the likeliest path, so that in a rotation the least recently used model comes first. The latest one is
    running, and comes after all that have a fair chance of being next.
    """
    recency: dict[Model, float] = {}
    followers: dict[Model, list[Model]] = {}
    for age, model in enumerate(reversed(history)):
        recency[model] = recency.get(model, 0) + _RECENCY**age
        if age:
            followers.setdefault(model, []).append(history[-age])

    def chances_after(previous: Model, taken: Collection[Model]) -> dict[Model, float]:
        chances = {model: chance for model, chance in recency.items() if model not in taken}
        for age, model in enumerate(followers.get(previous, ())):
            if model in chances:
                chances[model] += _HABIT_WEIGHT * _HABIT**age
        return chances

    rivals = chances_after(history[-1], history[-1:]) if history else {}
    contenders = {model for model, chance in rivals.items() if chance >= _FAIR_CHANCE * max(rivals.values())}
    order: list[Model] = []
    while len(order) < min(len(recency), _LOOK_AHEAD):
        must_wait = history[-1:] if contenders.difference(order) else ()
        chances = chances_after((order or history)[-1], {*order, *must_wait})
        order.append(max(chances, key=chances.__getitem__))
    return order + [model for model in recency if model not in order]


def rotation(history: Sequence[Model]) -> list[Model]:
    """If the latest model has come back in its old turn, those of the last round in theirs. Otherwise none."""
    loads = [model for model, _ in groupby(history)]
    turns = [index for index, model in enumerate(loads[:-1]) if model == loads[-1]]
    is_in_turn = turns and (not turns[-1] or loads[turns[-1] - 1] == loads[-2])
    return loads[turns[-1] + 1 :] if is_in_turn and history[-2] != history[-1] else []


def is_browsing(history: Sequence[Model]) -> bool:
    """Whether the user is trying one new model after another, so that the next is none that we know."""
    latest = history[-_BROWSING_LOADS:]
    return len(latest) == _BROWSING_LOADS and all(history.count(model) == 1 for model in latest)
