import io
import sys

import pytest
from support.files import weights, write

from warmload import CheckpointError, WarmCache
from warmload.loader.load import Load
from warmload.system.identity import FileIdentity
from warmload.timing.history import KEPT_LOADS
from warmload.timing.log import LoadLog
from warmload.timing.recorder import Recorder
from warmload.ui.sections.loads import render_history
from warmload.ui.sections.progress import render_alerts, render_running

MARKUP = "<script>.safetensors"


def fail(log, name, cause="is empty"):
    with pytest.raises(CheckpointError), log.recording(name):
        raise CheckpointError(f"{name} {cause}")


@pytest.fixture
def log(tmp_path):
    log, path = LoadLog(), write(tmp_path / "a.safetensors", weights(count=2))
    with log.recording("a.safetensors") as recorder:
        Load(FileIdentity.of(path), recorder, WarmCache(10**8)).fill(weights(count=2))
    fail(log, MARKUP)
    return log


def test_the_panel_shows_overlap_and_keeps_names_as_text(log):
    recorder = Recorder(MARKUP)
    recorder.advance(10**6, 4 * 10**6)
    page = render_history(log.reports, 2, log.judge), render_running(recorder), render_alerts(log.alerts)
    assert all("&lt;script&gt;" in part and "<script>" not in part for part in page)
    assert page[0].index("Read weights from disk") < page[0].index("At the same time") < page[0].index("Keep in RAM")
    assert "1 MB of 4 MB" in page[1]


def test_each_load_is_one_console_line_in_any_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252"))
    fail(LoadLog(), "模型\nb.safetensors")
    (line,) = output.getvalue().splitlines()
    assert line.startswith(rb"Warmload: \u6a21\u578b b.safetensors was not loaded.")


def test_the_log_is_bounded_and_a_repeated_failure_is_one_entry():
    log = LoadLog()
    for index in [*range(KEPT_LOADS + 5), 0, 0, 0]:
        fail(log, str(index))
    assert len(log.reports) == KEPT_LOADS
    assert [report.checkpoint for report in log.reports[:2]] == ["0", str(KEPT_LOADS + 4)]
