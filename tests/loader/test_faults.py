"""Faults in mid-load, in the library. test_faults_in_hosts.py has what a web UI's user then gets."""

import ctypes
import math
import os
import stat
import sys

import pytest
from support import faults
from support.faults import MEMORY_ERRORS, STAGES, STAGES_THAT_READ, injecting, raising, require_nothing_left
from support.files import differences, module_for, weights, write

from warmload import CheckpointError, WarmCache, load_file, load_into
from warmload.system import files, stalls
from warmload.transfer import buffers
from warmload.transfer.pacing import FileProbes

OLD, NEW = (weights(seed, count=4, shape=(1000, 2048)) for seed in (1, 2))


@pytest.fixture
def cache(tmp_path):
    """It holds another model."""
    load_into(module_for(OLD), write(tmp_path / "other.safetensors", NEW), cache=(cache := WarmCache(10**8)))
    return cache


@pytest.fixture
def path(tmp_path, cache):
    yield (path := write(tmp_path / "a.safetensors", OLD))
    require_nothing_left(cache, tmp_path)
    path.unlink(missing_ok=True)
    write(path, {})  # Windows keeps the name for as long as any handle is open.


def require_next_load_whole(path, cache, tensors):
    load_into(module := module_for(tensors), path, cache=cache)
    assert differences(module, tensors) == []


@pytest.mark.parametrize("stage", STAGES_THAT_READ)
def test_a_read_error(path, cache, monkeypatch, stage):
    with injecting(monkeypatch, stage, faults.read_error), pytest.raises(CheckpointError, match="Input/output error"):
        load_into(module_for(OLD), path, cache=cache)
    require_next_load_whole(path, cache, OLD)


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
@pytest.mark.parametrize("code", [64, 1450, 1453])  # A lost share, and two ways to lack memory.
def test_a_failed_read_keeps_the_cause_that_windows_gave(path, monkeypatch, code):
    def fail(*arguments):
        ctypes.set_last_error(code)
        return 0

    monkeypatch.setattr(files, "_read_file", fail)
    with pytest.raises(CheckpointError if code == 64 else MemoryError) as raised:
        load_file(path)
    assert ctypes.FormatError(code).strip(". ") in str(raised.value)
    assert ".." not in str(raised.value)


def test_reads_beyond_4_gib_and_beyond_the_end(tmp_path):
    (small := tmp_path / "a").write_bytes(b"0123456789")
    with files.open_for_reading(small) as file:
        files.read_at(file, small, 7, into := memoryview(bytearray(5)), at_least=3)
        assert into[:3] == b"789"
        for offset in (7, 10, 1 << 32):
            with pytest.raises(CheckpointError, match="changed while"):
                files.read_at(file, small, offset, into)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("change", ["replaced", "laid out anew", "shortened", "removed"])
def test_a_changing_file_gives_one_version_or_an_error(path, cache, monkeypatch, stage, change):
    version = dict(reversed(NEW.items())) if change == "laid out anew" else NEW
    content = write(path.with_stem("new"), version).read_bytes()
    fault = {"shortened": lambda: os.truncate(path, 5_000_000), "removed": path.unlink}.get(change)
    module = module_for(OLD)
    with injecting(monkeypatch, stage, fault or (lambda: faults.replace_unnoticeably(path, content))) as runs:
        try:
            load_into(module, path, cache=cache)
        except CheckpointError as error:
            problem = str(error)
        else:
            problem = None
    assert runs
    assert problem.startswith(path.name) if problem else [] in (differences(module, OLD), differences(module, NEW))
    if fault is None:
        require_next_load_whole(path, cache, NEW)


def test_a_part_in_ram_is_not_completed_from_another_version(path, monkeypatch, small_blocks):
    load_into(module := module_for(OLD), path, cache=(cache := WarmCache(9 * 10**6)))
    content = write(path.with_stem("new"), NEW).read_bytes()
    with (
        injecting(monkeypatch, "prepare", lambda: faults.replace_unnoticeably(path, content)),
        pytest.raises(CheckpointError, match="changed while"),
    ):
        load_into(module, path, cache=cache)
    require_next_load_whole(path, cache, NEW)


def test_a_chmod_in_mid_read_is_no_change(path, cache, monkeypatch):
    with injecting(monkeypatch, "later read", lambda: path.chmod(stat.S_IREAD | stat.S_IWRITE)) as runs:
        require_next_load_whole(path, cache, OLD)
    assert runs


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("error", MEMORY_ERRORS)
def test_lack_of_memory_empties_the_cache_and_is_tried_again(path, cache, monkeypatch, stage, error):
    with injecting(monkeypatch, stage, raising(MEMORY_ERRORS[error])):
        report = load_into(module := module_for(OLD), path, cache=cache)
    assert (differences(module, OLD), cache.held_bytes) == ([], 0)
    assert report.notes == ("Memory ran out, so the cache was emptied and the load was tried again.",)
    require_next_load_whole(path, cache, OLD)
    assert cache.held_bytes


def test_it_is_tried_again_only_once(path, monkeypatch):
    with injecting(monkeypatch, "prepare", raising(MemoryError), math.inf) as runs, pytest.raises(MemoryError):
        load_file(path)
    assert len(runs) == 2


@pytest.mark.parametrize("stage", STAGES_THAT_READ)
def test_a_stalled_mount_is_given_up(path, cache, monkeypatch, stage):
    # Another program's reads would start a trial of the drive, which rightly borrows an idle buffer.
    monkeypatch.setattr(FileProbes, "drive_bytes", lambda self: 0)
    with faults.stalling(monkeypatch) as hang, injecting(monkeypatch, stage, hang):
        with pytest.raises(CheckpointError, match=r"a\.safetensors was given up: its drive did not answer"):
            load_into(module := module_for(OLD), path, cache=cache)
        before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        for buffer in (idle := list(buffers._idle)):
            buffer.zero_()
    require_nothing_left(cache, path.parent)  # The read has come back by now.
    assert differences(module, before) == []
    assert not any(buffer.any() for buffer in idle)
    require_next_load_whole(path, cache, OLD)


def test_interrupt_ends_the_wait_for_a_stalled_mount(path, monkeypatch):
    monkeypatch.setattr(stalls, "SECONDS_IF_INTERRUPTED", 0.5)
    monkeypatch.setattr(stalls.STALL_LIMIT, "is_interrupted", lambda: True)
    with (
        faults.stalling(monkeypatch, math.inf) as hang,
        injecting(monkeypatch, "later read", hang),
        pytest.raises(CheckpointError, match="was given up"),
    ):
        load_file(path)


def test_failed_loads_leave_no_buffer(path, cache, monkeypatch):
    before = faults.live_buffers()
    for stage in ("first read", "later read", "write", "keep", "finish"):
        with injecting(monkeypatch, stage, raising(ZeroDivisionError)), pytest.raises(ZeroDivisionError):
            load_into(module_for(OLD), path, cache=cache)
    assert faults.live_buffers() <= before
