"""Having the next model warm, in the standalone host."""

import os
import random
import sys
import threading
from types import SimpleNamespace

import pytest
from support.files import differences, weights, write
from support.standalone import standalone
from support.waiting import wait_until

from warmload.common.units import GIB
from warmload.loader import keeping, load
from warmload.store import budget, page_tier, ram
from warmload.system import heap, page_cache
from warmload.system.memory import SystemMemory
from warmload.transfer import pacing
from warmload.ui.sections.table import Page, render_table

NAMES = A, B, C, D, E = [f"{name}.safetensors" for name in "abcde"]
SIZE = 4 * 600 * 1024 * 2

pytestmark = pytest.mark.usefixtures("short_waits", "small_reads")


def tensors(name):
    return weights(NAMES.index(name), count=4, shape=(600, 1024))


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    for name in NAMES:
        write(tmp_path / "models" / name, tensors(name))
    return tmp_path / "models"


@pytest.fixture
def fast_storage(monkeypatch):
    monkeypatch.setattr(keeping, "_SMALL_BYTES", 0)
    monkeypatch.setattr(keeping, "is_fast_to_read", lambda file: True)


def start(models, room=1, reads_ahead=True):
    return standalone(models, budget=room * SIZE, state=models.parent / "state", reads_ahead=reads_ahead)


def warm(host):
    return {file.path.name for file, _ in host.service.store.contents()}


def pause(host):
    """Until the upkeep has had its say, and no read is left."""
    guessing, ticks = host.manager._upkeep._guessing, []
    tick, guessing.tick = guessing.tick, lambda: ticks.append(tick())
    wait_until(lambda: len(ticks) > 1 and not host.service.prefetcher.jobs())
    del guessing.tick


def sources(host, names):
    found = []
    for name in names:
        host.switch(name)
        assert differences(host.tensors, tensors(name)) == []
        found.append(host.service.log.reports[0].source)
        pause(host)
    return found


def test_two_models_with_room_for_one_are_warm_at_every_return(models):
    with start(models) as host:
        assert sources(host, [A, B] * 3) == ["disk"] * 2 + ["ram"] * 4
        assert warm(host) == {A}
        assert "likely to be next" in host.service.log.reports[0].notes[-1]


@pytest.mark.parametrize("is_short", [True, False])
def test_where_ram_is_short_a_guess_gets_what_the_heap_gives_back(models, monkeypatch, is_short):
    def measure(untouched_bytes=0):
        room = SIZE * (1 if trims else 0.5 if is_short else 9)
        return SystemMemory(2 * GIB, int(GIB + room - host.service.store.filled_bytes))

    trims = []
    with start(models) as host:
        monkeypatch.setattr(heap, "trim", lambda: trims.append(True))
        monkeypatch.setattr(ram, "measure_memory", measure)
        monkeypatch.setattr(budget, "_JITTER_BYTES", 0)
        host.service.store.follows_memory, host.service.store.chosen_budget_bytes = True, None
        assert (sources(host, [A, B, A, B])[-1], bool(trims)) == ("ram", is_short)


def test_a_rotation_with_room_for_one_is_warm_once_it_has_gone_round(models):
    with start(models) as host:
        assert sources(host, [A, B, C] * 3)[4:] == ["ram"] * 5


def test_with_room_for_both_the_disk_is_left_alone(models, reads):
    with start(models, room=2) as host:
        sources(host, [A, B])
        reads.clear()
        assert (sources(host, [A, B, A]), reads) == (["ram"] * 3, [])


def test_browsing_reads_nothing_ahead_and_an_idle_disk_stays_idle(models, reads):
    with start(models) as host:
        sources(host, [A, B, C])
        reads.clear()
        sources(host, [D, E])
        pause(host)
        assert set(reads) == {D, E}


def test_switched_off_it_reads_only_what_is_loaded(models, reads, fast_storage):
    with start(models, reads_ahead=False) as host:
        for name in [A, B, A, B]:
            reads.clear()
            sources(host, [name])
            assert set(reads) <= {name}
        assert warm(host) == {A}


def test_after_a_restart_the_likeliest_next_comes_back_beside_the_pins(models):
    with start(models, room=2) as host:
        sources(host, [A, B, A])
        host.manager.pin(C)
    with start(models, room=2) as host:
        wait_until(lambda: warm(host) == {B, C})
        assert sources(host, [B]) == ["ram"]


@pytest.mark.parametrize("history", [None, b"", b'{"version": 1, "data": [7'])
def test_without_a_sound_history_nothing_is_guessed(models, reads, history):
    with start(models) as host:
        sources(host, [A, B])
    path = models.parent / "state" / "history.json"
    path.unlink() if history is None else path.write_bytes(history)
    reads.clear()
    with start(models) as host:
        pause(host)
        assert reads == []


@pytest.mark.parametrize("fault", ["gone", "cut short", "unreadable"])
def test_a_guess_that_cannot_be_read_is_skipped_quietly(models, reads, caplog, fault):
    def refuse(name):
        if name == B:
            raise OSError(5, "Input/output error")

    with start(models) as host:
        sources(host, [A, B])
        if fault == "unreadable":
            reads.before = refuse
        else:
            (models / B).unlink() if fault == "gone" else os.truncate(models / B, SIZE // 2)
        caplog.clear()
        assert sources(host, [A]) == ["ram"]
        assert (host.service.prefetcher.failures, B in warm(host)) == ({}, False)
        assert [record for record in caplog.records if record.levelname != "INFO"] == []


def test_a_guess_that_hangs_holds_up_no_load(models, reads):
    is_stuck, may_go_on = threading.Event(), threading.Event()
    with start(models) as host:
        sources(host, [A, B])
        reads.before = lambda name: name == B and (is_stuck.set() or may_go_on.wait(60))
        host.switch(A)
        assert is_stuck.wait(60)
        reads.clear()
        host.switch(C)
        assert (set(reads), differences(host.tensors, tensors(C))) == ({C}, [])
        may_go_on.set()


def test_what_the_user_has_evicted_stays_out_and_a_preload_stays_in(models):
    with start(models) as host:
        sources(host, [A, B])
        host.manager.evict(A)
        pause(host)
        assert A not in warm(host)
        host.manager.preload(D)
        pause(host)
        sources(host, [A, B])
        assert warm(host) == {D}


def test_from_fast_storage_a_load_keeps_nothing_until_it_is_over(models, reads, fast_storage):
    with start(models, room=2) as host:
        held = []
        reads.before = lambda name: host.service.is_loading() and held.append(host.service.store.held_bytes)
        assert sources(host, [A]) == ["disk"]
        assert (set(held), warm(host), host.service.log.reports[0].notes) == ({0}, {A}, ())
        assert sources(host, [B, A]) == ["disk", "ram"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_only_unasked_reads_have_a_low_priority(models, reads, fast_storage):
    with start(models) as host:
        seen = set()
        reads.before = lambda name: seen.add((host.service.is_loading(), os.getpriority(os.PRIO_PROCESS, 0)))
        sources(host, [A, B])
        assert seen == {(True, os.getpriority(os.PRIO_PROCESS, 0)), (False, 19)}


def test_on_fast_storage_a_load_does_not_wait_for_a_preload_of_its_file(models, reads, fast_storage):
    with start(models) as host:
        is_reading, jobs = threading.Event(), host.service.prefetcher.jobs

        def hold(name):
            if not is_reading.is_set():
                is_reading.set()
                wait_until(lambda: jobs()[0].is_awaited)

        reads.before = hold
        host.manager.preload(A)
        assert is_reading.wait(60)
        host.switch(A)
        assert "Copy weights from RAM" not in [phase.name for phase in host.service.log.reports[0].phases]
        assert differences(host.tensors, tensors(A)) == []


@pytest.mark.parametrize(("cached_share", "is_fast"), [(0, False), (0.7, False), (1, True)])
def test_a_hard_disk_is_fast_only_for_a_file_that_is_cached_however_often_it_is_asked(
    models, monkeypatch, cached_share, is_fast
):
    clock, sampled = SimpleNamespace(now=0.0), set()

    def read_at(file, path, offset, into):
        is_first = not sampled  # It meets a busy processor.
        clock.now += 0.02 * (is_first or (offset >= cached_share * SIZE and offset not in sampled))
        sampled.add(offset)

    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(pacing, "read_at", read_at)
    monkeypatch.setattr(pacing, "_SAMPLE_BYTES", 1000)
    monkeypatch.setattr(pacing, "_chance", random.Random(1))
    assert {pacing.is_fast_to_read(load.FileIdentity.of(models / A)) for _ in range(5)} == {is_fast}


def test_a_favourite_that_has_been_deleted_makes_way_for_the_next_likeliest(models):
    with start(models) as host:
        sources(host, [C, A, B, A, B])
        (models / A).unlink()
        wait_until(lambda: warm(host) == {C})


def state_of(host, name):
    page = Page("checkpoint", [row for row in host.manager.rows() if row.name == name], [], {}, None)
    return render_table(page, "name", descending=False, if_empty="")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_page_cache_gets_what_the_budget_cannot_hold_and_the_table_says_so(models, monkeypatch):
    monkeypatch.setattr(page_tier, "_SECONDS_BETWEEN_LOOKS", 0)
    page_cache.drop_from_page_cache(models / A)
    if page_cache.bytes_in_page_cache(models / A):
        pytest.skip("this file system lies in RAM")
    with start(models, room=0) as host:
        sources(host, [A])
        page_cache.drop_from_page_cache(models / A)
        sources(host, [B])
        assert '">5 MB in the system' in state_of(host, A)
        page_cache.drop_from_page_cache(models / A)
        assert "in the system" not in state_of(host, A)


def test_where_the_system_does_not_tell_the_table_says_probably(models, monkeypatch):
    monkeypatch.setattr(page_tier, "bytes_in_page_cache", lambda path: None)
    with start(models, room=0) as host:
        sources(host, [A, B])
        assert "probably 5 MB in the system" in state_of(host, A)


@pytest.mark.parametrize(("available", "released"), [(SIZE, [A]), (10 * SIZE, [])])
def test_a_file_is_in_both_tiers_only_while_ram_is_plentiful(models, monkeypatch, available, released):
    calls = []
    monkeypatch.setattr(page_tier, "measure_memory", lambda: SystemMemory(10**10, available))
    monkeypatch.setattr(
        page_tier, "release_from_page_cache", lambda path, end, size: calls.append((path.name, end == size))
    )
    with start(models) as host:
        sources(host, [A, B])
    assert calls == [(name, True) for name in released]
