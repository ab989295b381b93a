import threading

import pytest
from support import card as stand_in_card


def pytest_addoption(parser):
    parser.addoption("--stock", metavar="URL", help="a running web UI without Warmload")
    parser.addoption("--warmload", metavar="URL", help="a running web UI with Warmload")
    parser.addoption("--checkpoints", metavar="A,B,...", help="the checkpoints to compare (default: all)")
    parser.addoption("--predictions", metavar="EPSILON,V", help="the same weights, marked to predict either")


@pytest.fixture
def card(monkeypatch):
    with stand_in_card.installed(monkeypatch) as card:
        yield card


@pytest.fixture(autouse=True)
def no_reader_outlives_its_load():
    yield
    assert [thread for thread in threading.enumerate() if thread.name == "warmload-stream"] == []
