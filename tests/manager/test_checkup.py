"""The check of the machine inside a host."""

import threading
from contextlib import contextmanager

import pytest
from support.files import weights, write
from support.memory import Machine
from support.standalone import standalone
from support.waiting import wait_until

from warmload.common.units import GIB
from warmload.manager import checkup
from warmload.manager.errors import RefusedError
from warmload.manager.report import check_of, report_of

A, B = "a.safetensors", "b.safetensors"


@pytest.fixture
def host(tmp_path, short_waits):
    write(tmp_path / A, weights(count=2))
    write(tmp_path / B, weights(1, count=1))
    with standalone(tmp_path) as host:
        host.switch(A)
        yield host


@contextmanager
def checking(host, reads, until=None):
    """Holds the check in its first load, by default until it is told to stop."""
    is_reading, control = threading.Event(), host.manager.checkup

    def hold(name):
        is_reading.set()
        wait_until(until or (lambda: control.latest.findings.stopped_because))

    reads.before = hold
    control.start()
    wait_until(is_reading.is_set)
    yield control.latest.findings
    wait_until(lambda: not control.is_running)


def test_it_leaves_the_running_model_the_cache_and_the_history_alone(host, reads):
    before = host.service.store.holdings(), host.service.log.reports
    reads.clear()
    with pytest.raises(RefusedError, match="No check has ended"):
        check_of(host.manager)
    with checking(host, reads, until=lambda: True) as findings:
        pass
    assert (set(reads), findings.failures, findings.stopped_because) == ({B}, [], "")
    assert (host.service.store.holdings(), host.service.log.reports) == before
    assert "| Buffered reads | pass |" in report_of(host.manager)
    assert check_of(host.manager)["facts"]["Model"].startswith(B)


def test_it_is_refused_during_a_job_a_load_and_another_check(host, reads, monkeypatch):
    with host.service.loading(B, []), pytest.raises(RefusedError, match="A job or a load is running"):
        host.manager.checkup.start()
    with checking(host, reads) as findings:
        with pytest.raises(RefusedError, match="running already"):
            host.manager.checkup.start()
        monkeypatch.setattr(host, "is_working", lambda: True)
    assert "gave way" in findings.summary
    with pytest.raises(RefusedError, match="A job or a load is running"):
        host.manager.checkup.start()


def test_a_load_begins_only_once_the_check_has_ended(host, reads):
    with checking(host, reads) as findings, host.service.loading(B, [host.folder / B]):
        assert not host.manager.checkup.is_running
        assert "gave way" in findings.summary


def test_it_gives_way_to_a_preload(host, reads):
    with checking(host, reads) as findings:
        host.manager.preload(B)
    assert "gave way" in findings.summary
    wait_until(lambda: B in host.manager.warm_names())


def test_it_gives_up_its_ram_before_a_warm_model_does(host, reads, monkeypatch):
    store = host.service.store
    machine = Machine(monkeypatch, store, room=store.held_bytes)
    with checking(host, reads) as findings:
        machine.room -= GIB // 2
        store.give_way_if_short()
        assert host.manager.warm_names() == [A]
        machine.room -= GIB
    assert "RAM ran short" in findings.summary
    wait_until(lambda: not store.held_bytes)  # The cache follows the memory again.


def test_cancel_does_not_wait_for_a_drive_that_hangs(host, reads, monkeypatch):
    monkeypatch.setattr(checkup, "_SECONDS_TO_STOP", 0)
    answers = threading.Event()
    with checking(host, reads, until=answers.is_set) as findings:
        host.manager.checkup.cancel()
        assert (host.manager.checkup.is_running, host.service.scheduler.is_busy) == (False, False)
        answers.set()
    assert "cancelled" in findings.summary
