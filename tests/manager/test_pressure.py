"""Giving way to other programs and to the web UI, and locking pages only while they are in nobody's way."""

import gc

import pytest
from support.files import differences, weights, write
from support.gpu import DEVICE
from support.memory import Machine
from support.scale import set_everywhere
from support.standalone import standalone
from support.waiting import wait_until

from warmload.loader import keeping, load
from warmload.store import locking
from warmload.transfer import devices

NAMES = A, B, C = [f"{name}.safetensors" for name in "abc"]
SIZE = 4 * 600 * 1024 * 2

pytestmark = pytest.mark.usefixtures("short_waits", "small_reads")


def tensors(name):
    return weights(NAMES.index(name), count=4, shape=(600, 1024))


@pytest.fixture
def models(tmp_path):
    for name in NAMES:
        write(tmp_path / name, tensors(name))
    return tmp_path


def warm(host):
    return {file.path.name for file, _ in host.service.store.contents()}


@pytest.mark.parametrize("is_working", [False, True])
def test_the_running_models_copy_goes_first_and_a_pin_goes_last_and_comes_back(models, monkeypatch, is_working):
    set_everywhere(monkeypatch, "_PIN_RETRY_SECONDS", 0.05)
    with standalone(models) as host:
        machine = Machine(monkeypatch, host.service.store, 3 * SIZE)
        host.manager.pin(C)
        for name in (A, B):
            host.switch(name)
        wait_until(lambda: warm(host) == {A, B, C})
        host.is_working = lambda: is_working
        for room, left in [(2, {A, C}), (1, {C}), (0, set())]:
            machine.room = room * SIZE
            wait_until(lambda left=left: warm(host) == left)
        machine.room, host.is_working = SIZE, lambda: False
        wait_until(lambda: warm(host) == {C})


def test_it_gives_way_while_a_load_waits_for_its_drive(models, monkeypatch, reads):
    with standalone(models) as host:
        store = host.service.store
        machine = Machine(monkeypatch, store, 3 * SIZE)
        host.switch(A)

        def take_memory(name):
            if reads.count(B) >= 4:
                machine.room = -(10**6)
                wait_until(lambda: not store.held_bytes)

        reads.before = take_memory
        host.switch(B)
        assert (store.held_bytes, differences(host.tensors, tensors(B))) == (0, [])


def test_a_new_model_grows_into_the_ram_of_its_own_copy(models, monkeypatch, reads):
    with standalone(models) as host:
        Machine(monkeypatch, host.service.store, SIZE)
        host.manager.preload(A)
        wait_until(lambda: warm(host) == {A})
        reads.clear()
        held, write_span = set(), load.Transfer.write
        monkeypatch.setattr(
            load.Transfer, "write", lambda *a: held.add(host.service.store.held_bytes) or write_span(*a)
        )
        host.switch(A)
        assert (held, reads, differences(host.tensors, tensors(A))) == ({0}, [], [])


@pytest.fixture
def locked(gpu, models, monkeypatch):
    """A host whose model came from fast storage, and whose copy has since been read and locked."""
    gc.collect()
    assert devices.upload_method(DEVICE).asynchronous
    monkeypatch.setattr(keeping, "_SMALL_BYTES", 0)
    monkeypatch.setattr(keeping, "is_fast_to_read", lambda file: True)
    with standalone(models, device=DEVICE, reads_ahead=True) as host:
        host.is_working = lambda: True
        host.switch(A)
        wait_until(lambda: warm(host) == {A})
        assert gpu.registered == {}
        host.is_working = lambda: False
        wait_until(lambda: sum(gpu.registered.values()) == SIZE)
        yield host


def test_on_windows_pages_are_unlocked_for_good_once_vram_runs_full(gpu, locked, monkeypatch):
    monkeypatch.setattr(locking, "LOCKS_ARE_SCARCE", True)
    gpu.free_bytes = 10**8
    wait_until(lambda: gpu.registered == {})
    for name in (B, A):
        locked.switch(name)
    assert (locked.service.log.reports[0].source, differences(locked.tensors, tensors(A))) == ("ram", [])
    assert gpu.registered == {}


@pytest.mark.parametrize("is_windows", [False, True])
def test_on_windows_a_job_larger_than_any_before_gets_the_locked_pages(gpu, locked, monkeypatch, is_windows):
    monkeypatch.setattr(locking, "LOCKS_ARE_SCARCE", is_windows)
    found = []
    for pixels in (100, 100, 50, 400):
        wait_until(lambda: gpu.registered)
        locked.is_working = lambda: True
        locked.service.locking.before_job(pixels)
        found.append(bool(gpu.registered))
        locked.is_working = lambda: False
    assert found == [not is_windows, True, True, not is_windows]


def test_on_windows_pages_are_unlocked_also_while_they_are_refilled_ahead(gpu, locked, monkeypatch, reads):
    monkeypatch.setattr(locking, "LOCKS_ARE_SCARCE", True)
    left = []

    def run_full(name):
        if not left:
            left.append(sum(gpu.registered.values()))
            locked.service.locking.give_up()
            left.append(sum(gpu.registered.values()))

    set_everywhere(monkeypatch, "BLOCK_BYTES", SIZE)  # So that B gets the very block that A has.
    locked.service.store.chosen_budget_bytes, reads.before = SIZE, run_full
    locked.manager.preload(B)
    wait_until(lambda: warm(locked) == {B})
    assert left == [SIZE, 0]
