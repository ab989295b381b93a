"""Each test produces a cause, follows its verdict's remedy, and finds it gone.

Delays stand for slow hardware and slow code.
"""

import hashlib
import mmap
import os
import shutil
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import forks
from support.files import noise, write
from support.host import checkpoint, start
from support.standalone import standalone
from support.waiting import wait_until

from warmload.loader import hashing
from warmload.system import drives, memory, volumes
from warmload.timing import log, verdicts
from warmload.timing.verdicts import verdicts_on
from warmload.transfer import sources
from warmload.transfer.transfer import Transfer

A, B, SD2, FULL = (f"{name}.safetensors" for name in ("a", "b", "sd2", "full"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / A, checkpoint(1))
    write(folder / B, checkpoint(2))
    write(folder / SD2, checkpoint(3, width=1024))
    write(folder / FULL, {"model_ema.all": noise(1_200_000)} | checkpoint(4, dtype=torch.float32))
    torch.save(checkpoint(5), folder / "old.ckpt")
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    for seed, name in enumerate((A, B)):
        write(folder / name, {"model.diffusion_model.w": noise(6_200_000, seed=seed)})
    return folder


@pytest.fixture
def slow_disk(monkeypatch):
    """One head, at 20 MB/s. Staged copies lie elsewhere."""
    head, read_at = threading.Lock(), sources.read_at

    def slowly(file, path, offset, into, **options):
        with head:
            time.sleep(len(into) / 20e6 * (not path.name.startswith("warmload-")))
        read_at(file, path, offset, into, **options)

    monkeypatch.setattr(sources, "read_at", slowly)


def delay(monkeypatch, owner, name, seconds=1.0):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: time.sleep(seconds) or original(*args, **kwargs))


def verdict(service, cause):
    report = service.log.reports[0]
    (found,) = (each for each in service.log.judge(report) if each.cause == cause)
    assert found.remedy
    assert 0 < found.saving_seconds <= report.seconds
    return found


def causes(service):
    return [each.cause for each in service.log.judge(service.log.reports[0])]


def test_a_slow_disk_with_its_speed(large, slow_disk, monkeypatch, capsys):
    monkeypatch.setattr(log, "_LONG_LOAD_SECONDS", 0.5)
    with standalone(large) as host:
        host.switch(A)
        found = verdict(host.service, "disk")
        assert 0 < int(found.finding.split("which gave ")[1].removesuffix(" MB/s.")) <= 20
        assert found.actions == ("pin",)  # The only fast drive is the models' own.
        assert "NVMe" in found.remedy
        assert str(found) in capsys.readouterr().out
        assert not {"cache", "fp32", "ema", "rebuild"} & set(causes(host.service))
        host.manager.pin(found.subject)
        assert (verdict(host.service, "disk").is_remedied, verdict(host.service, "disk").actions) == (True, ())
        host.switch(B)
        host.switch(A)
        assert "disk" not in causes(host.service)


@pytest.mark.usefixtures("slow_drive")
def test_a_slow_disk_without_room_for_a_pin(large, slow_disk, monkeypatch, tmp_path):
    fast = volumes.FastVolume(tmp_path / "fast", drives.Storage(drives.SSD, "an SSD"), 30 * 10**9)
    monkeypatch.setattr(volumes, "fast_volumes", lambda: [fast])
    with standalone(large, budget=0) as host:
        host.switch(A)
        assert verdict(host.service, "disk").actions == ("stage",)
        assert host.manager.stager.proposals() == [(str(fast.folder), "15", "an SSD with 30.00 GB free")]
        assert list(host.manager.stager.agree(str(fast.folder), "15").files) == [large / A]
        assert host.service.staging.wait(60)
        assert verdict(host.service, "disk").is_remedied
        host.switch(B)
        host.switch(A)
        assert (host.service.log.reports[0].source, "disk" in causes(host.service)) == ("staged", False)


def test_an_ssd_is_not_to_be_left_for_another(large, slow_disk, monkeypatch):
    monkeypatch.setattr(sources, "storage_of", lambda path: drives.Storage(drives.SSD, "an SSD"))
    with standalone(large) as host:
        host.switch(A)
        host.manager.evict(A)
        assert verdict(host.service, "disk").actions == ("pin", "preload")
        host.switch(B)
        host.manager.preload(A)
        wait_until(lambda: not host.service.prefetcher.jobs())
        host.switch(A)
        assert "disk" not in causes(host.service)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no table of mounts")
@pytest.mark.parametrize(
    ("mount", "words"), [(("9p", "aname=drvfs"), "through WSL"), (("nfs4", ""), "network mount (nfs4)")]
)
def test_wsl_and_network_mounts_are_named(large, slow_disk, monkeypatch, mount, words):
    monkeypatch.setattr(drives, "mounts", lambda: [(str(large), *mount)])
    with standalone(large) as host:
        host.switch(A)
        assert words in verdict(host.service, "disk").finding


@pytest.mark.parametrize(("budget", "order"), [(10**6, [A]), (15 * 10**6, [A, B, A, B])])
def test_a_cache_that_is_too_small(large, slow_disk, budget, order):
    with standalone(large, budget=budget) as host:
        for name in order:
            host.switch(name)
        assert f"its budget is {budget // 10**6} MB, and it lacked 12 MB" in verdict(host.service, "cache").finding
        assert verdict(host.service, "cache").actions == ("budget",)
        host.manager.change_budget("Automatic")
        for name in [B, A] * 2:
            host.switch(name)
        assert not {"cache", "disk"} & set(causes(host.service))


def test_a_model_that_the_user_evicted_is_not_the_caches_fault(large, slow_disk):
    with standalone(large) as host:
        host.switch(A)
        host.switch(B)
        host.manager.evict(A)
        host.switch(A)
        assert "cache" not in causes(host.service)


def test_fp32_and_ema_bytes(models, slow_disk, monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "WORTH_SECONDS", 0.02)
    shutil.copy(models / FULL, tmp_path)
    with start(tmp_path, FULL) as host:
        host.serve()
        service, manager = host.adapter.service, host.adapter.host.manager
        manager.listed(FULL)
        assert verdict(service, "fp32").actions == verdict(service, "ema").actions == ("optimise",)
        smaller = manager.optimiser.start(manager.listed(FULL))
        wait_until(lambda: smaller in host.sd_models.checkpoint_aliases)
        assert verdict(service, "fp32").remedy.startswith(f"Switch to {smaller}")
        host.select(smaller)
        assert not {"fp32", "ema"} & set(causes(service))
    with start(models, FULL) as host:
        assert "1 MB of 2 MB were read only" in verdict(host.adapter.service, "fp32").finding
        assert "2 MB of the file are EMA" in verdict(host.adapter.service, "ema").finding
    with start(models, FULL, no_half=True, no_hashing=True) as host:  # Now neither costs anything.
        assert not {"fp32", "ema"} & set(causes(host.adapter.service))


def test_hashing(models, monkeypatch):
    def slow_digest():
        digest = hashlib.sha256()
        return SimpleNamespace(update=lambda data: time.sleep(0.8) or digest.update(data), hexdigest=digest.hexdigest)

    monkeypatch.setattr(hashing, "hashlib", SimpleNamespace(sha256=slow_digest))
    with start(models, A) as host:
        host.draw()
        assert host.last_load.phases[-1].name == "Wait for the hash before the first infotext"
        assert "--no-hashing" in verdict(host.adapter.service, "hash").remedy
        host.serve()
        host.adapter.host.manager.preload(B)
        wait_until(lambda: host.sd_models.checkpoint_aliases[B].sha256)
        host.select(B)
        host.draw()
        assert "hash" not in causes(host.adapter.service)


def test_a_rebuild_for_another_architecture(models, monkeypatch):
    with start(models, A) as host:
        delay(monkeypatch, host.network.Model, "__init__")
        host.select(SD2)
        assert "its architecture" in verdict(host.adapter.service, "rebuild").finding
        host.select(A)
        host.select(B)
        assert "rebuild" not in causes(host.adapter.service)


@pytest.mark.parametrize("kind", ["forge", "reforge"])
def test_a_rebuild_in_a_fork(tmp_path, monkeypatch, kind):
    write(tmp_path / A, forks.checkpoint(1))
    write(tmp_path / SD2, forks.checkpoint(2, width=2048))
    with forks.start(kind, tmp_path) as host:
        host.switch(A)
        delay(monkeypatch, host.layers, "build", 0.4)
        host.switch(SD2)
        assert "differs" in verdict(host.adapter.service, "rebuild").finding


def test_another_extension_by_name(models):
    with start(models, A) as host:
        host.script_callbacks.model_loaded.append(lambda model: time.sleep(1))
        host.select(B)
        assert "the callback of other" in verdict(host.adapter.service, "extensions").finding
        host.script_callbacks.model_loaded.pop()
        host.select(A)
        assert "extensions" not in causes(host.adapter.service)


def test_the_hosts_own_steps(models, monkeypatch):
    with start(models, A) as host:
        with monkeypatch.context() as slow_vae:
            delay(slow_vae, host.sd_vae, "load_vae")
            host.select(B)
        assert "external VAE" in verdict(host.adapter.service, "host").finding
        host.select(A)
        assert "host" not in causes(host.adapter.service)


def test_a_pickle(models, monkeypatch):
    with start(models, A) as host:
        delay(monkeypatch, torch, "load")
        host.select("old.ckpt")
        assert "safetensors" in verdict(host.adapter.service, "format").remedy
        host.serve()
        host.adapter.host.manager.listed("old.ckpt")
        assert verdict(host.adapter.service, "format").actions == ("pin",)
        host.adapter.host.manager.pin("old.ckpt")
        host.select(A)
        host.select("old.ckpt")
        assert "format" not in causes(host.adapter.service)


def test_slow_copying_is_not_blamed_on_the_disk(large, monkeypatch):
    with standalone(large) as host:
        with monkeypatch.context() as busy_processor:
            delay(busy_processor, Transfer, "write", 0.5)
            host.switch(A)
        assert causes(host.service)[0] == verdict(host.service, "copy").cause
        host.switch(B)
        assert "copy" not in causes(host.service)


def test_swapping_by_the_systems_counters(large, monkeypatch):
    swapped, write_span = [], Transfer.write

    def write_on_a_full_machine(*arguments):
        if host.service.store.held_bytes > 20 * 10**6:
            swapped[:] = [9 * 10**8]
            time.sleep(0.5)
        write_span(*arguments)

    monkeypatch.setattr(log, "measure_swapping", lambda: memory.SwapCounters(0, swapped.pop() if swapped else 0))
    monkeypatch.setattr(Transfer, "write", write_on_a_full_machine)
    with standalone(large) as host:
        host.switch(A)
        host.switch(B)
        assert "swapped 900 MB" in verdict(host.service, "swap").finding
        assert verdict(host.service, "swap").actions == ("budget",)
        host.manager.change_budget(str(host.service.store.held_bytes / 2e9))
        host.switch(A)
        assert "swap" not in causes(host.service)


@pytest.mark.skipif(sys.platform != "linux" or not psutil.swap_memory().total, reason="needs Linux with swap")
def test_real_swapping(large, monkeypatch):
    monkeypatch.setattr(verdicts, "WORTH_SECONDS", 0)
    ballast, write_span, page_out = mmap.mmap(-1, 200 * 10**6, mmap.MAP_PRIVATE), Transfer.write, 21  # MADV_PAGEOUT
    ballast.write(os.urandom(10**6) * 200)
    with standalone(large) as host:
        before = memory.measure_swapping()
        monkeypatch.setattr(Transfer, "write", lambda *args: ballast.madvise(page_out) or write_span(*args))
        host.switch(A)
        if memory.measure_swapping().written - before.written < 10**8:
            pytest.skip("the system did not swap when asked to")
        assert "the system swapped" in verdict(host.service, "swap").finding


def test_a_quick_load_has_nothing_to_fix(large, monkeypatch):
    monkeypatch.setattr(verdicts, "WORTH_SECONDS", 60)  # However busy this machine is.
    with standalone(large) as host:
        for name in (A, B, A):
            host.switch(name)
        (found,) = verdicts_on(host.service.log.reports[0])
        assert found.finding.startswith("Nothing worth fixing: the weights came from RAM")
