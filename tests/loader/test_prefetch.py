"""Reading in the background, in the standalone host."""

import threading
import time

import pytest
from support.files import differences, weights, write
from support.standalone import standalone
from support.waiting import wait_until

from warmload.manager.outlook import Choice
from warmload.transfer.pacing import FileProbes
from warmload.transfer.spans import SPAN_BYTES

A, B, C = (f"{name}.safetensors" for name in "abc")
SIZE = 12 * 1200 * 2048 * 2


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate((A, B, C)):
        write(folder / name, weights(seed, count=12))
    return folder


@pytest.fixture
def host(models, reads, small_blocks, monkeypatch):
    reads.before = lambda name: time.sleep(0.03)
    monkeypatch.setattr(FileProbes, "overlap_gain", lambda self: 1.0)  # One stream, as from a hard disk.
    with standalone(models, budget=2 * SIZE) as host:
        yield host


def finish(host):
    wait_until(lambda: not host.service.prefetcher.jobs() and not host.service.prefetcher.running)
    return {file.path.name for file, _ in host.service.store.contents()}


def foresee(host, name):
    host.service.afterwards.may_read = True
    host.manager.read_for_job([Choice(name, (host.folder / name,))], [])


def in_mid_read(reads, condition):
    """Holds the sixth read of A until the condition is true. Returns an event that is set on getting there."""
    reached = threading.Event()

    def before(name):
        time.sleep(0.03)
        if name == A and reads.count(A) >= 5 and not reached.is_set():
            reached.set()
            wait_until(condition)

    reads.before = before
    return reached


def test_a_load_sets_a_preload_aside_which_goes_on_where_it_stopped(host, reads):
    prefetcher = host.service.prefetcher
    reached = in_mid_read(reads, lambda: prefetcher.running.must_stop)
    host.manager.preload(A)
    reached.wait()
    host.switch(B)
    assert finish(host) == {A, B}
    first, last = reads.index(B), len(reads) - reads[::-1].index(B)
    assert A not in reads[first:last]
    assert 0 < reads[last:].count(A) < reads.count(B)
    host.switch(A)
    assert (host.service.log.reports[0].source, differences(host.tensors, weights(0, count=12))) == ("ram", [])


def test_a_load_of_the_same_file_joins_the_read(host, reads):
    reached = in_mid_read(reads, lambda: host.service.prefetcher.running.is_awaited)
    host.manager.preload(A)
    reached.wait()
    wait_until(lambda: host.service.prefetcher.running.is_worth_joining)  # Its progress is reported in ticks.
    host.switch(A)
    host.switch(B)
    assert reads.count(A) == reads.count(B)
    joined = host.service.log.reports[1]
    assert (joined.source, joined.bytes_read, joined.phases[0].name) == ("disk", SIZE, "Read weights from disk")


def test_a_read_pauses_while_the_host_may_need_the_disk(host, reads):
    prefetcher, is_needed = host.service.prefetcher, threading.Event()
    host.service.scheduler.host_may_read = is_needed.is_set
    reached = in_mid_read(reads, is_needed.is_set)
    host.manager.preload(A)
    reached.wait()
    is_needed.set()
    wait_until(lambda: prefetcher.running.recorder.waiting.seconds > 0.3)
    count = len(reads)
    time.sleep(0.3)
    assert len(reads) == count
    is_needed.clear()
    assert finish(host) == {A}


def test_reading_ahead_never_pushes_out_a_pinned_model(host):
    for name in (A, B):
        host.manager.pin(name)
    finish(host)
    foresee(host, C)
    assert finish(host) == {A, B}


def test_evicting_stops_a_preload(host, reads):
    reached = in_mid_read(reads, lambda: host.service.prefetcher.running.is_cancelled)
    host.manager.preload(A)
    reached.wait()
    host.manager.evict(A)
    assert (finish(host), host.service.store.held_bytes) == (set(), 0)


def test_recycled_blocks_count_as_held_while_they_are_refilled(host, reads):
    host.switch(B)
    host.switch(C)
    cache, may_go_on = host.service.store, threading.Event()
    reached = in_mid_read(reads, may_go_on.is_set)
    host.manager.preload(A)
    reached.wait()
    filled = cache.filled_bytes
    may_go_on.set()
    assert filled > 2 * SIZE - SPAN_BYTES


def test_a_preload_that_was_evicted_gets_no_credit(host):
    host.manager.preload(A)
    finish(host)
    host.service.store.clear()
    host.switch(A)
    assert (host.service.log.reports[0].bytes_read, host.service.log.reports[0].notes) == (SIZE, ())


def test_a_job_that_is_foreseen_goes_before_a_preload(host, reads):
    reached = in_mid_read(reads, lambda: len(host.service.prefetcher.jobs()) == 2)
    host.manager.preload(A)
    reached.wait()
    foresee(host, B)
    assert (finish(host), reads[-1]) == ({A, B}, A)
