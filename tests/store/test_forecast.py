"""The order in which models are expected. In a history, each letter is a load."""

import random

import pytest

from warmload.store.forecast import is_browsing, likely_order


@pytest.mark.parametrize(
    ("history", "order"),
    [
        ("", ""),
        ("a", "a"),
        ("ab", "ab"),
        ("abab", "ab"),
        ("abcdabcda", "bcda"),
        ("ababcababab", "abc"),  # One visit does not make a favourite.
        ("abcabcabcdedede", "decab"),
    ],
)
def test_the_order(history, order):
    assert "".join(likely_order(history)) == order


def test_every_model_has_one_place_and_the_running_one_is_never_first():
    chance = random.Random(15)
    for _ in range(200):
        history = [chance.randrange(chance.choice([3, 40])) for _ in range(chance.randrange(1, 60))]
        order = likely_order(history)
        assert sorted(order) == sorted(set(history))
        assert order[0] != history[-1] or len(order) == 1


@pytest.mark.parametrize(("history", "answer"), [("abc", False), ("abcd", True), ("abcda", False), ("ababwxyz", True)])
def test_browsing(history, answer):
    assert is_browsing(history) == answer
