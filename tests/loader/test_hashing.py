import hashlib
import threading

import pytest
import torch
from support.files import weights, write

from warmload.loader import hashing
from warmload.loader.load import Load
from warmload.loader.scheduler import DiskScheduler
from warmload.system.identity import FileIdentity
from warmload.timing.recorder import Recorder


def load_with_hash(path, names, may_read):
    (scheduler := DiskScheduler()).host_may_read = lambda: not may_read.is_set()
    load = Load(FileIdentity.of(path), Recorder(""))
    job = load.hash_job = hashing.HashJob(scheduler, load.file.identity)
    load.fill({name: torch.empty(1200, 2048) for name in names})
    job.finish()
    return job


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.safetensors", weights(), misalign=1)


def test_a_whole_load_needs_no_second_read(path):
    job = load_with_hash(path, weights(), may_read=threading.Event())
    assert job.wait(30)
    assert (job.sha256, job.bytes_reread) == (hashlib.sha256(path.read_bytes()).hexdigest(), 0)


@pytest.mark.parametrize("names", [["w0", "w1", "w2"], ["w0", "w5"], ["w4"]], ids="+".join)
def test_skipped_ranges_are_read_afterwards_and_only_when_allowed(path, names):
    job = load_with_hash(path, names, may_read := threading.Event())
    assert not job.wait(0.05)
    may_read.set()
    assert job.wait(30)
    assert job.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (job.bytes_reread < path.stat().st_size) == ("w0" in names)


def test_a_load_that_outruns_the_hash_still_gives_the_true_one(path, monkeypatch):
    monkeypatch.setattr(hashing, "MAX_BACKLOG_BYTES", 10**6)
    (may_read := threading.Event()).set()
    job = load_with_hash(path, weights(), may_read)
    assert job.wait(30)
    assert job.bytes_reread
    assert job.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_file_that_changes_meanwhile_gets_no_hash(path):
    job = load_with_hash(path, ["w0"], may_read := threading.Event())
    write(path, weights(seed=1, count=7))
    may_read.set()
    assert job.wait(30)
    assert job.sha256 is None
