import gc
import sys
import threading
import typing

import pytest
from support import gpu as stand_in_gpu
from support import scale

from warmload.loader import stage_job
from warmload.store import entry, ram
from warmload.store.staged import folder
from warmload.transfer import sources, spans

sys.dont_write_bytecode = False  # Each start of a stand-in web UI imports its adapter anew.


def pytest_addoption(parser):
    parser.addoption("--stock", metavar="URL", help="a running web UI without Warmload")
    parser.addoption("--warmload", metavar="URL", help="a running web UI with Warmload")
    parser.addoption("--checkpoints", metavar="A,B,...", help="the checkpoints to compare (default: all)")
    parser.addoption("--predictions", metavar="EPSILON,V", help="the same weights, marked to predict either")
    parser.addoption("--slow", metavar="A,B,C", help="three checkpoints on slow storage")
    parser.addoption("--modules", metavar="WHOLE,SHARDED", help="in Forge or Neo, one text encoder in both forms")
    parser.addoption("--no-vae", metavar="NAME", help="a checkpoint without a VAE")
    parser.addoption("--holed", metavar="NAME", help="a checkpoint with zeros in its middle")
    parser.addoption(
        "--families", metavar="FILE", help="in Forge or Neo, a JSON file of checkpoints with their modules"
    )
    parser.addoption("--recorded", metavar="FILE", help="remembers stock's images of those between runs")
    parser.addoption("--steps", type=int, default=30, help="enough for sampling to outlast a read of one")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Frees the last test's models. After a large import, freezing spares later collections the walk through it."""
    for value in getattr(sys.modules.get("fastapi.dependencies.models"), "__dict__", {}).values():
        if hasattr(value, "cache_clear"):  # FastAPI remembers each route, and with it a web UI's models.
            value.cache_clear()
    for clear in typing._cleanups:  # So does each subscripted generic, through the classes of an adapter.
        clear()
    gc.collect()
    if len(gc.get_objects()) > 50_000:
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log a name that is not Unicode, which xdist cannot send between processes."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture
def gpu(monkeypatch):
    with stand_in_gpu.installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def reads(monkeypatch):
    """Notes the file of each read of weights, and calls `reads.before` first."""

    class Reads(list):
        def before(self, name):
            pass

    def read_at(file, path, *args, **kwargs):
        seen.before(path.name)
        seen.append(path.name)
        return original(file, path, *args, **kwargs)

    seen, original = Reads(), sources.read_at
    monkeypatch.setattr(sources, "read_at", read_at)
    monkeypatch.setattr(sources.FileSource, "is_fast", False)  # Joined reads would make their count depend on timing.
    return seen


@pytest.fixture
def small_reads(monkeypatch):
    with pytest.MonkeyPatch.context() as patch:  # Its own, which a test cannot undo.
        scale.shrink(patch)
        yield
        monkeypatch.undo()  # Later, it would put the small sizes back for good.


@pytest.fixture
def short_waits(monkeypatch):
    """For the manager, and its watch on the folders."""
    scale.hasten(monkeypatch)


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a file of a few megabytes can be kept in part."""
    for module in (ram, entry):
        monkeypatch.setattr(module, "BLOCK_BYTES", spans.SPAN_BYTES)


@pytest.fixture
def slow_drive(monkeypatch):
    """Every model counts as lying on another drive than the staging folder, and a slow one."""
    monkeypatch.setattr(stage_job, "on_one_drive", lambda source, folder: False)
    monkeypatch.setattr(stage_job, "SLOW_SPEED", 1e15)
    monkeypatch.setattr(folder, "FREE_BYTES_LEFT", 0)


@pytest.fixture(autouse=True)
def no_reader_outlives_its_load():
    yield
    assert [thread for thread in threading.enumerate() if thread.name == "warmload-stream"] == []
