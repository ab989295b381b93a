import pytest

from warmload.loader.scheduler import Priority
from warmload.manager.warming import Warming


@pytest.fixture(autouse=True)
def in_proportion(small_reads, short_waits):
    """The stand-ins' models have about a megabyte."""


@pytest.fixture
def no_guesses(monkeypatch):
    """For a test of which files are read when. A guess may rightly add one at any tick of the upkeep."""
    guess = Warming.guess

    def unless_guessed(warming, choice, priority, **options):
        if priority is not Priority.GUESS:
            guess(warming, choice, priority, **options)

    monkeypatch.setattr(Warming, "guess", unless_guessed)
