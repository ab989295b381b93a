"""Each test produces one cause, and looks for its verdict. Delays stand for slow hardware and slow code."""

import hashlib
import mmap
import os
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

from warmload.loader import hashing
from warmload.system import drives, memory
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
    """One head, at 20 MB/s."""
    head, read_at = threading.Lock(), sources.read_at

    def slowly(file, path, offset, into, **options):
        with head:
            time.sleep(len(into) / 20e6)
        read_at(file, path, offset, into, **options)

    monkeypatch.setattr(sources, "read_at", slowly)


def delay(monkeypatch, owner, name, seconds=1.0):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: time.sleep(seconds) or original(*args, **kwargs))


def verdict(service, cause):
    report = service.log.reports[0]
    (found,) = (each for each in verdicts_on(report, service.log.reports) if each.cause == cause)
    assert found.remedy
    assert 0 < found.saving_seconds <= report.seconds
    return found


def causes(service):
    return [each.cause for each in verdicts_on(service.log.reports[0], service.log.reports)]


def test_a_slow_disk_with_its_speed(large, slow_disk, monkeypatch, capsys):
    monkeypatch.setattr(log, "_LONG_LOAD_SECONDS", 0.5)
    with standalone(large) as host:
        host.switch(A)
        found = verdict(host.service, "disk")
        assert 0 < int(found.finding.split("which gave ")[1].removesuffix(" MB/s.")) <= 20
        assert "set a staging folder" in found.remedy
        assert "NVMe" in found.remedy
        assert str(found) in capsys.readouterr().out
        assert not {"cache", "fp32", "ema", "rebuild"} & set(causes(host.service))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no table of mounts")
@pytest.mark.parametrize(
    ("mount", "words"), [(("9p", "aname=drvfs"), "through WSL"), (("nfs4", ""), "network mount (nfs4)")]
)
def test_wsl_and_network_mounts_are_named(large, slow_disk, monkeypatch, mount, words):
    monkeypatch.setattr(drives, "_mounts", lambda: [(str(large), *mount)])
    with standalone(large) as host:
        host.switch(A)
        assert words in verdict(host.service, "disk").finding


@pytest.mark.parametrize(("budget", "order"), [(10**6, [A]), (15 * 10**6, [A, B, A, B])])
def test_a_cache_that_is_too_small(large, slow_disk, budget, order):
    with standalone(large, budget=budget) as host:
        for name in order:
            host.switch(name)
        assert f"its budget is {budget // 10**6} MB, and it lacked 12 MB" in verdict(host.service, "cache").finding


def test_a_model_that_the_user_evicted_is_not_the_caches_fault(large, slow_disk):
    with standalone(large) as host:
        host.switch(A)
        host.switch(B)
        host.manager.evict(A)
        host.switch(A)
        assert "cache" not in causes(host.service)


def test_fp32_and_ema_bytes(models, slow_disk, monkeypatch):
    monkeypatch.setattr(verdicts, "WORTH_SECONDS", 0.02)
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


def test_a_rebuild_for_another_architecture(models, monkeypatch):
    with start(models, A) as host:
        delay(monkeypatch, host.network.Model, "__init__")
        host.select(B)
        assert "rebuild" not in causes(host.adapter.service)
        host.select(SD2)
        assert "its architecture" in verdict(host.adapter.service, "rebuild").finding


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


def test_the_hosts_own_steps(models, monkeypatch):
    with start(models, A) as host:
        delay(monkeypatch, host.sd_vae, "load_vae")
        host.select(B)
        assert "external VAE" in verdict(host.adapter.service, "host").finding


def test_a_pickle(models, monkeypatch):
    with start(models, A) as host:
        delay(monkeypatch, torch, "load")
        host.select("old.ckpt")
        assert "safetensors" in verdict(host.adapter.service, "format").remedy


def test_slow_copying_is_not_blamed_on_the_disk(large, monkeypatch):
    delay(monkeypatch, Transfer, "write", 0.5)
    with standalone(large) as host:
        host.switch(A)
        assert causes(host.service)[0] == verdict(host.service, "copy").cause


def test_swapping_by_the_systems_counters(large, monkeypatch):
    counters = iter([(0, 0), (0, 0), (0, 0), (0, 9 * 10**8)])
    monkeypatch.setattr(log, "measure_swapping", lambda: memory.SwapCounters(*next(counters)))
    with standalone(large) as host:
        host.switch(A)
        delay(monkeypatch, Transfer, "write", 0.5)
        host.switch(B)
        assert "swapped 900 MB" in verdict(host.service, "swap").finding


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
