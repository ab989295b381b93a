"""Console lines are log records, which a program can route or silence."""

import logging
import runpy

import pytest

from warmload.common import console
from warmload.common.console import hub_logger, logger
from warmload.timing.log import LoadLog


@pytest.fixture(autouse=True)
def restored_logger(monkeypatch):
    monkeypatch.setattr(logger, "handlers", [h for h in logger.handlers if isinstance(h, console.ConsoleHandler)])
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    yield
    logger.setLevel(logging.INFO)


def load_and_fail():
    log = LoadLog()
    with log.recording("100%s.safetensors"):
        pass
    with pytest.raises(OSError, match="gone"), log.recording("b.safetensors"):
        raise OSError("gone")


@pytest.mark.parametrize("root_level", [logging.DEBUG, logging.ERROR])
def test_a_line_appears_once_whatever_the_root_logger_does(monkeypatch, capsys, root_level):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    monkeypatch.setattr(logging.root, "level", root_level)
    runpy.run_path(console.__file__)  # As a second copy of the package would.
    logger.info("%s is loaded.", "a\nb")
    hub_logger.warning("The hub is busy.")
    assert capsys.readouterr() == ("Warmload: a b is loaded.\n", "Warmload: The hub is busy.\n")


def test_a_level_silences_lines_even_if_set_before_the_import(capsys):
    logger.setLevel(logging.ERROR)
    runpy.run_path(console.__file__)
    hub_logger.warning("The hub is busy.")
    load_and_fail()
    assert capsys.readouterr() == ("Warmload: b.safetensors was not loaded. OSError: gone\n", "")


def test_records_can_go_to_the_programs_own_handlers(capsys, caplog):
    logger.handlers.clear()
    logger.propagate = True
    load_and_fail()
    assert [(record.name, record.levelname) for record in caplog.records] == [
        ("warmload", "INFO"),
        ("warmload", "ERROR"),
    ]
    assert "100%s.safetensors" in caplog.messages[0]
    assert capsys.readouterr() == ("", "")
