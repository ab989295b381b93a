"""Whose turn it is on a drive."""

import threading
from contextlib import suppress
from pathlib import Path

import pytest
from support.waiting import wait_until

from warmload.common.errors import ReadStoppedError
from warmload.loader import scheduler as scheduling
from warmload.loader.scheduler import DiskScheduler, Job, Priority


class Reader(Job):
    """Notes each of its reads. One with a gate stays in its first read until that opens."""

    def __init__(self, scheduler, name, priority, gate=None):
        super().__init__(scheduler, priority, Path(name))
        self.gate, self.is_queued = gate, True
        scheduler.start(self)

    def run(self):
        with suppress(ReadStoppedError):
            for _ in range(2):
                self.wait_for_turn()
                self.scheduler.reads.append(self.path.name)
                assert self.gate is None or self.gate.wait(30)


@pytest.fixture
def scheduler(monkeypatch):
    monkeypatch.setattr(scheduling, "_drive_of", lambda path: hash(path.parent))
    scheduler = DiskScheduler()
    scheduler.reads = []
    return scheduler


def reads_in_the_end(scheduler):
    wait_until(lambda: not scheduler.jobs(Job))
    return "".join(scheduler.reads)


def test_jobs_wait_for_a_load_and_then_go_by_priority(scheduler):
    priorities = {"c": Priority.CONVERT, "h": Priority.HASH, "p": Priority.PIN, "q": Priority.PIN, "i": Priority.HASH}
    with scheduler.foreground():
        jobs = [Reader(scheduler, name, priority) for name, priority in priorities.items()]
        assert not jobs[0].wait(0.05)
        assert scheduler.reads == []
    assert reads_in_the_end(scheduler) == "ppqqiihhcc"


def test_the_hash_of_a_model_that_is_chosen_again_goes_first(scheduler):
    with scheduler.foreground():
        first, _ = (Reader(scheduler, name, Priority.HASH) for name in "ab")
        scheduler.renew(first)
    assert reads_in_the_end(scheduler) == "aabb"


def test_a_more_urgent_job_gets_the_drive_within_one_read(scheduler):
    Reader(scheduler, "s", Priority.STAGE, gate := threading.Event())
    wait_until(lambda: scheduler.reads)
    urgent = Reader(scheduler, "f", Priority.FORESEEN)
    assert not urgent.wait(0.05)
    wait_until(lambda: urgent.drive is not None)
    gate.set()
    assert reads_in_the_end(scheduler) == "sffs"


def test_a_stalled_drive_holds_up_no_other(scheduler):
    Reader(scheduler, "nas/a", Priority.FORESEEN, gate := threading.Event())
    wait_until(lambda: scheduler.reads)
    assert Reader(scheduler, "ssd/b", Priority.PIN).wait(30)
    gate.set()
    assert reads_in_the_end(scheduler) == "abba"


def test_only_a_job_that_is_awaited_reads_while_the_web_ui_may(scheduler):
    (host_reads := threading.Event()).set()
    scheduler.host_may_read = host_reads.is_set
    Reader(scheduler, "p", Priority.PRELOAD)
    (awaited := Reader(scheduler, "h", Priority.HASH)).hurry()
    assert awaited.wait(30)
    assert scheduler.reads == ["h", "h"]
    host_reads.clear()
    assert reads_in_the_end(scheduler) == "hhpp"


def test_a_cancelled_job_ends_without_a_read(scheduler):
    with scheduler.foreground():
        (job := Reader(scheduler, "p", Priority.PIN)).cancel()
        assert job.wait(30)
    assert scheduler.reads == []


def test_a_jobs_add_on_reads_while_the_web_ui_builds_but_not_while_a_load_reads(scheduler):
    scheduler.host_may_read = lambda: True
    with scheduler.foreground():
        with scheduler.reading():
            later, now = Reader(scheduler, "l", Priority.ADD_ON_LATER), Reader(scheduler, "n", Priority.ADD_ON_NOW)
            assert not now.wait(0.05)
        assert now.wait(30)
        assert not later.wait(0.05)
    scheduler.host_may_read = lambda: False
    assert reads_in_the_end(scheduler) == "nnll"


def test_a_selection_comes_before_an_add_on_that_has_yet_to_begin(scheduler):
    with scheduler.reading():
        jobs = Reader(scheduler, "n", Priority.ADD_ON_NOW), Reader(scheduler, "s", Priority.SELECTED)
        wait_until(lambda: all(job.drive is not None for job in jobs))
    assert reads_in_the_end(scheduler) == "ssnn"


def test_a_selection_waits_for_an_add_on_that_has_begun(scheduler):
    Reader(scheduler, "n", Priority.ADD_ON_NOW, gate := threading.Event())
    wait_until(lambda: scheduler.reads)
    selected = Reader(scheduler, "s", Priority.SELECTED)
    wait_until(lambda: selected.drive is not None)
    gate.set()
    assert reads_in_the_end(scheduler) == "nnss"


def test_a_hash_on_a_fast_drive_does_not_wait_for_the_sampler(scheduler):
    scheduler.host_may_read = lambda: True
    with scheduler.foreground():
        guess, hashing = Reader(scheduler, "p", Priority.PIN), Reader(scheduler, "h", Priority.HASH)
        hashing.reads_beside_host = True
    assert hashing.wait(30)
    assert (scheduler.reads, guess.cancel()) == (["h", "h"], None)
