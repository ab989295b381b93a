import io
import sys

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from support.files import weights, write

from warmload import CheckpointError, WarmCache
from warmload.checkpoint.identity import FileIdentity
from warmload.load import Load
from warmload.timing.log import KEPT_LOADS, LoadLog
from warmload.timing.recorder import Recorder
from warmload.ui.render import render_loads, render_running, render_status
from warmload.ui.routes import add_routes
from warmload.ui.status import Status

MARKUP = "<script>.safetensors"
LOADS = "/warmload/v1/loads"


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


def client_for(log, api_accounts=()):
    add_routes(app := FastAPI(), log, list(api_accounts))
    return TestClient(app)


def test_the_route_lists_loads_newest_first(log):
    failed, loaded = client_for(log).get(LOADS).json()
    assert (failed["checkpoint"], failed["error"]) == (MARKUP, f"{MARKUP} is empty")
    assert (loaded["source"], loaded["precision"], loaded["device"], loaded["error"]) == ("disk", "fp16", "cpu", None)
    assert sum(phase["bytes"] for phase in loaded["phases"]) == loaded["bytes_read"] == 2 * 1200 * 2048 * 2
    assert sum(phase["seconds"] for phase in loaded["phases"]) == pytest.approx(loaded["seconds"])


def test_the_route_needs_the_api_login(log):
    client = client_for(log, ["ann:secret", "bo:pässword"])
    assert client.get(LOADS, auth=("bo", "pässword")).status_code == 200
    for attempt in ({}, {"auth": ("ann", "wrong")}, {"headers": {"Authorization": "Basic ?x"}}):
        assert client.get(LOADS, **attempt).status_code == 401


def test_the_route_needs_the_page_login(log):
    client = client_for(log)
    client.app.auth, client.app.tokens = {"ann": "secret"}, {"abc": "ann"}  # As Gradio keeps them.
    assert client.get(LOADS).status_code == 401
    assert client.get(LOADS, headers={"Cookie": "access-token-unsecure=xyz"}).status_code == 401
    assert client.get(LOADS, headers={"Cookie": "access-token-unsecure=abc"}).status_code == 200


def test_the_panel_shows_overlap_and_keeps_names_as_text(log):
    recorder = Recorder(MARKUP)
    recorder.advance(10**6, 4 * 10**6)
    page = render_loads(log.reports), render_running(recorder), render_status(Status(((MARKUP, 1),), 1, True))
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
