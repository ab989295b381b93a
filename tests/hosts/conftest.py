import pytest


@pytest.fixture(autouse=True)
def in_proportion(small_reads, short_waits):
    """The stand-ins' models have about a megabyte."""
