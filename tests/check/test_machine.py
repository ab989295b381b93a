"""The check of a machine, on the CPU and on the stand-in GPU."""

import gc
import itertools
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from support.files import noise, raw_bytes, weights, write, write_gguf
from support.gpu import DEVICE, Gpu

from warmload.check import loads, machine
from warmload.check.machine import MachineCheck
from warmload.common.units import GIB, MIB
from warmload.manager.report import anonymous
from warmload.store.locking import NEARLY_FULL_BYTES
from warmload.system import memory, page_cache
from warmload.transfer import page_locks, sources
from warmload.transfer.devices import upload_method

CPU = torch.device("cpu")
ON_ANY_DEVICE = ["RAM cache", "Buffered reads", "Plain-copy fallback"]
LOCKED = ["RAM cache, page-locked", "RAM cache, page-locked, with a cast"]
PATHS = [name + cast for name in ON_ANY_DEVICE for cast in ("", ", with a cast")]


@pytest.fixture(autouse=True)
def in_proportion(small_reads, monkeypatch):
    monkeypatch.setattr(machine, "_UPLOAD_BYTES", MIB)
    monkeypatch.setattr(machine, "_LEAST_BYTES", MIB)
    monkeypatch.setattr(machine, "_MOST_SECONDS", 10**6)


@pytest.fixture
def model(tmp_path):
    odd = {"wide": noise(999, dtype=torch.float32), "nan": torch.full((3,), torch.nan), "step": torch.tensor(7)}
    return write(tmp_path / "a.safetensors", weights(count=8, shape=(200, 2048)) | odd, misalign=1)


def run(device, *models, ram_bytes=GIB, is_in_web_ui=False):
    (check := MachineCheck(device, models, ram_bytes, is_in_web_ui=is_in_web_ui)).run()
    return check.findings


def having(outcome, findings):
    return {check.name: check.detail for check in findings.checks if check.outcome == outcome}


@contextmanager
def leaving_nothing_on(gpu):
    """The job that the check gives way to cannot wait for the garbage collector."""
    torch.zeros(1, device=DEVICE)  # The stand-in's first call makes torch import, which leaves its frames in a cycle.
    gc.collect()
    gc.disable()
    try:
        yield
        assert (gpu.allocated_bytes(), gpu.registered, page_locks.locked_bytes()) == (0, {}, 0)
    finally:
        gc.enable()


def corrupt(gpu, monkeypatch, applies):
    """Flips one bit of the uploads for which `applies(source, non_blocking)`."""

    def copy(destination, source, non_blocking=False):
        if source.is_cpu and not destination.is_cpu and applies(source, non_blocking):
            source = source.clone()
            source.view(-1).view(torch.uint8)[-1] ^= 0x20
        return Gpu._copy(gpu, destination, source, non_blocking)

    monkeypatch.setattr(gpu, "_copy", copy)


def test_a_sound_gpu_passes_each_path_and_nothing_is_left(model, gpu):
    before = model.read_bytes(), model.stat().st_mtime_ns, list(model.parent.iterdir())
    with leaving_nothing_on(gpu):
        findings = run(DEVICE, model)
    passed = having("pass", findings)
    assert findings.failures == []
    assert passed.keys() >= {"GPU self-check", "Disk", "Upload", "Cached load by safetensors", *PATHS, *LOCKED}
    assert ("Direct reads" in passed) == page_cache.supports_direct_reads(model)
    assert "fp32 to fp16" in passed["Buffered reads, with a cast"]
    timed = {(time.state, time.loader) for time in findings.times}
    assert timed >= {("cached", "Warmload"), ("cached", "safetensors"), ("warm", "Warmload, page-locked")}
    assert findings.upload.keys() == {"Warmload", "plain copy", "plain copy from pinned RAM"}
    assert (model.read_bytes(), model.stat().st_mtime_ns, list(model.parent.iterdir())) == before


def test_a_gpu_that_corrupts_bytes_fails(model, gpu, monkeypatch):
    corrupt(gpu, monkeypatch, lambda source, non_blocking: True)
    failed = having("fail", findings := run(DEVICE, model))
    assert failed.keys() >= {"GPU self-check", "Cached load", *PATHS}
    assert failed["Buffered reads"] == "11 of 11 tensors arrived with wrong bytes."
    assert findings.times == []


def test_a_failed_self_check_is_a_failure_although_loads_fall_back(model, gpu, monkeypatch):
    corrupt(gpu, monkeypatch, lambda source, non_blocking: non_blocking)
    findings = run(DEVICE, model)
    assert findings.failures == ["GPU self-check"]
    assert having("pass", findings).keys() >= {*PATHS}
    assert having("skipped", findings).keys() >= {*LOCKED}


def test_a_fault_that_the_self_check_misses_fails_its_own_path(model, gpu, monkeypatch):
    corrupt(gpu, monkeypatch, lambda source, non_blocking: page_locks.is_page_locked(source))
    assert run(DEVICE, model).failures == ["Upload", *LOCKED]


def test_a_path_that_writes_nothing_fails(model, monkeypatch):
    monkeypatch.setattr(loads.PlainWriter, "write", lambda writer, writes: None)
    assert run(CPU, model).failures == ["Plain-copy fallback", "Plain-copy fallback, with a cast"]


def test_wrong_direct_reads_fail(model, monkeypatch):
    def read_at(file, path, offset, into, at_least=None):
        original(file, path, offset, into, at_least)
        if at_least is not None:
            into[at_least - 1] ^= 0x20

    if not page_cache.supports_direct_reads(model):
        pytest.skip("the temporary folder refuses direct reads")
    original = sources.read_at
    monkeypatch.setattr(sources, "read_at", read_at)
    monkeypatch.setattr(sources.FileProbes, "direct_speed", lambda probes: 0)  # No other load turns to them.
    assert run(CPU, model).failures == ["Direct reads", "Direct reads, with a cast"]


def test_a_drivers_error_is_a_failure_and_a_refusal_is_not(model, gpu, monkeypatch):
    def fail(*args):
        raise RuntimeError("CUDA error: unspecified launch failure\nadvice")

    monkeypatch.setattr(loads.PlainWriter, "write", fail)
    monkeypatch.setattr(gpu, "cudaHostRegister", lambda *args: 2)
    findings = run(DEVICE, model)
    assert set(having("fail", findings).values()) == {"RuntimeError (CUDA error: unspecified launch failure)"}
    assert "refused to lock" in having("skipped", findings)[LOCKED[0]]


def test_pages_are_locked_although_warm_models_have_taken_the_limit(model, gpu, monkeypatch):
    monkeypatch.setattr(page_locks, "_LOCKED_SHARE_OF_RAM", 0)
    assert having("pass", run(DEVICE, model)).keys() >= {*LOCKED}


def test_gguf(tmp_path, gpu):
    tensors = {"blocks": (8, (512, 1024), raw_bytes(noise(512 * 32 * 17))), "norm": (0, (8,), bytes(range(32)))}
    findings = run(DEVICE, write_gguf(tmp_path / "a.gguf", tensors))
    assert (findings.failures, having("pass", findings).keys() >= {*PATHS, *LOCKED}) == ([], True)
    assert "does not read GGUF" in having("skipped", findings)["Cached load by safetensors"]


@pytest.mark.parametrize("limit", ["free RAM", "free VRAM", "the disk's speed"])
def test_the_part_follows_the_tightest_limit(model, gpu, monkeypatch, limit):
    nbytes, measure_disk = 2 * MIB, machine.measure_disk
    speed = nbytes / machine._SECONDS_FOR_A_READ if limit == "the disk's speed" else 1e9
    monkeypatch.setattr(machine, "measure_disk", lambda *args: replace(measure_disk(*args), one_stream=speed))
    if limit == "free VRAM":
        gpu.free_bytes = NEARLY_FULL_BYTES + 2 * nbytes
    upload_method(DEVICE)
    gpu.reset_counts()
    findings = run(DEVICE, model, ram_bytes=3 * nbytes if limit == "free RAM" else GIB)
    assert findings.failures == []
    assert "2 of its 11 tensors (2 MB, fp16)" in findings.facts["Model"]
    assert f"set by {limit}" in findings.facts["Model"]
    assert gpu.peak_bytes < nbytes + MIB  # With the writer's buffer.


def test_without_room_it_still_tests_the_disk(model, gpu):
    without_ram = run(DEVICE, model, ram_bytes=0)
    gpu.free_bytes = 0
    for findings, lacking in (without_ram, "free RAM"), (run(DEVICE, model), "free VRAM"):
        assert having("pass", findings).keys() == {"GPU self-check", "Disk"}
        assert all(f"too little {lacking}" in reason for reason in having("skipped", findings).values())
        assert findings.failures == []


def test_it_passes_over_files_that_it_cannot_load(model, tmp_path):
    (pickle := tmp_path / "b.ckpt").write_bytes(b"PK" * 9999)
    (short := tmp_path / "c.safetensors").write_bytes(model.read_bytes()[:-99])
    assert run(CPU, pickle, short, model).facts["Model"].startswith(model.name)
    findings = run(CPU, pickle, short)
    assert (having("pass", findings).keys(), findings.failures) == ({"Disk"}, [])


@pytest.mark.parametrize(
    ("left", "outcome", "words"), [(0, "pass", "exactly."), (None, "pass", "not confirm"), (GIB, "skipped", "keeps")]
)
def test_it_says_whether_cold_was_cold(model, monkeypatch, left, outcome, words):
    dropped = []
    monkeypatch.setattr(page_cache, "CAN_DROP_FROM_PAGE_CACHE", True)
    monkeypatch.setattr(page_cache, "drop_from_page_cache", dropped.append)
    monkeypatch.setattr(page_cache, "bytes_in_page_cache", lambda path: left)
    findings = run(CPU, model)
    assert words in having(outcome, findings)["Cold load"]
    assert dropped == [model, model]
    assert sum(time.state == "cold" for time in findings.times) == 2 * (outcome == "pass")


@pytest.mark.parametrize("is_windows", [False, True])
def test_a_web_ui_maps_no_file_on_a_mount_or_on_windows(model, monkeypatch, is_windows):
    monkeypatch.setattr(machine, "is_on_a_mount", lambda path: not is_windows)
    monkeypatch.setattr(machine, "_MAPPING_MAY_CRASH", is_windows)
    assert "Cached load by safetensors" in having("pass", run(CPU, model))
    assert "Cached load by safetensors" in having("skipped", run(CPU, model, is_in_web_ui=True))


def test_a_stop_in_mid_read_frees_everything(model, gpu, reads):
    check = MachineCheck(DEVICE, [model], GIB, is_in_web_ui=False)

    def on_step(name):
        if name == LOCKED[0]:
            reads.before = lambda name: check.stop("Enough.")

    with leaving_nothing_on(gpu):
        check.run(on_step)
    assert having("skipped", check.findings)[LOCKED[0]] == check.findings.checks[-1].detail == "Enough."
    assert check.findings.failures == []


def test_it_ends_when_its_time_is_up(model, monkeypatch):
    monkeypatch.setattr(machine, "_MOST_SECONDS", -1)
    assert run(CPU, model).summary == "The time for the check ran out. 0 passed, 0 failed, 17 skipped."


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has a commit limit")
def test_windows_commit_and_paging_file(model, monkeypatch):
    assert run(CPU).facts.keys() >= {"Commit limit", "Paging file"}
    monkeypatch.setattr(memory, "measure_commit", lambda: memory.Commit(20 * 10**9, 6 * 10**8, 4 * 10**9, 10**8))
    findings = run(CPU, model)
    assert findings.facts["Commit limit"] == "600 MB of 20.00 GB available"
    assert findings.facts["Paging file"] == "4.00 GB, and can grow by 100 MB"
    assert "commit limit has no room" in having("skipped", findings)["Cached load by safetensors"]


def test_a_gpu_that_has_gone_bad_since_its_first_load_fails_without_a_model(gpu, monkeypatch):
    assert upload_method(DEVICE).asynchronous
    corrupt(gpu, monkeypatch, lambda source, non_blocking: True)
    assert run(DEVICE).failures == ["GPU self-check", "Upload"]


def test_each_timed_load_is_compared(model, monkeypatch):
    load, turns = loads.load_with_safetensors, itertools.count()
    monkeypatch.setattr(loads, "load_with_safetensors", lambda *arguments: next(turns) and load(*arguments))
    assert run(CPU, model).failures == ["Cached load by safetensors"]


def test_an_unreadable_file_is_passed_over(model):
    gone = model.with_name("gone.safetensors")
    assert run(CPU, gone, model).failures == []
    assert run(CPU, gone).failures == ["Disk"]


def test_the_drivers_words_reach_the_report(gpu, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with more checks.")

    monkeypatch.setattr(gpu, "Stream", fail)
    assert anonymous(having("fail", run(DEVICE))["GPU self-check"]).endswith("access was encountered).")
